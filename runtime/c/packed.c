// ---- Lays out the rows of a block format, as the manifest says.

static const deg_row_entry *deg_find_row(const char *format, int64_t width, deg_error *error) {
  for (const deg_row_entry *row = deg_rows; format && row->format; row++) {
    if (row->width == width && !strcmp(row->format, format)) return row;
  }
  deg_refuse(error, DEG_ERROR_NOT_BUILT,
             "deg: this build has no rows of %lld values in the format `%.60s`; give a kernel that format and that length with --set",
             (long long)width, format ? format : "");
  return NULL;
}

deg_result deg_row_bytes(const char *format, int64_t width, size_t *blocks, size_t *packed, deg_error *error) {
  const deg_row_entry *row = deg_find_row(format, width, error);
  if (!row) return DEG_ERROR_NOT_BUILT;
  if (blocks) *blocks = row->block_bytes;
  if (packed) *packed = row->packed_bytes;
  return DEG_OK;
}

static void deg_lay_out(const deg_row_entry *row, const deg_plane_entry *plane, const uint8_t *source, uint8_t *target) {
  for (size_t first = 0, span = 0; first < plane->size; first += plane->period, span += row->span_bytes) {
    for (size_t place = 0; place < plane->period && first + place < plane->size; place++) {
      const deg_move_entry *move = &deg_moves[plane->first_move + place * plane->moves];
      uint32_t byte = 0;
      for (uint32_t count = plane->moves; count; count--, move++) {
        if (span + move->at < row->block_bytes) byte |= (source[span + move->at] >> move->down & move->mask) << move->up;
      }
      target[plane->start + first + place] = (uint8_t)byte;
    }
  }
}

deg_result deg_pack(const char *format, int64_t width, size_t rows, const void *blocks, void *packed, deg_error *error) {
  const deg_row_entry *row = deg_find_row(format, width, error);
  if (!row) return DEG_ERROR_NOT_BUILT;
  if (!rows || !width) return DEG_OK;
  if (!blocks || !packed) return deg_refuse(error, DEG_ERROR_ARGUMENT, "deg_pack: `blocks` or `packed` is null");
  for (size_t at = 0; at < rows; at++) {
    const uint8_t *source = (const uint8_t *)blocks + at * row->block_bytes;
    uint8_t *target = (uint8_t *)packed + at * row->packed_bytes;
    if (row->planes.count) memset(target, 0, row->packed_bytes);
    else memcpy(target, source, row->block_bytes);
    DEG_EACH(plane, row->planes) deg_lay_out(row, &deg_planes[plane], source, target);
  }
  return DEG_OK;
}
