// ---- The form of the tables: manifest.json, with numbers in place of names.

// A run of entries in another table.
typedef struct {
  uint32_t first, count;
} deg_span;

#define DEG_EACH(index, span) for (uint32_t index = (span).first; index < (span).first + (span).count; index++)
#define DEG_NOTHING 0xffffffffu

// A call keeps its values in slots. Each parameter has these, in order, and other names follow.
enum { DEG_SELF, DEG_SHAPE, DEG_DTYPE, DEG_FORMAT, DEG_KIND, DEG_VALUE, DEG_SHOWN, DEG_NEW, DEG_SAME, DEG_OFFSET, DEG_FACTS };

// An operation on a span of deg_operands. A leaf has only `first`: a slot, or a place in a table of constants.
typedef struct {
  uint32_t op;
  deg_span operands;
} deg_node;

typedef struct {
  const char *name;
  uint32_t size;
  double low, high;  // of an integer, or of a float that saturates
  int fraction, bias; // of a float that is narrower than f32
} deg_type_entry;

// A step that binds a call. `needs` are slots in deg_operands, and the last three are nodes.
typedef struct {
  uint32_t slot;
  deg_span needs;
  uint32_t unless, value, refuse;
} deg_rule_entry;

enum { DEG_IN, DEG_OUT, DEG_INOUT, DEG_REAL_SCALAR, DEG_INT_SCALAR, DEG_TYPE_ARGUMENT };

typedef struct {
  const char *name;
  uint32_t kind;
  size_t place;    // in the kernel's struct of arguments
  uint32_t reuses; // a parameter's number
  uint32_t form;   // a node: its type and shape as text
} deg_parameter_entry;

// A tensor that a variant binds. One that is no parameter is scratch.
typedef struct {
  const char *name;
  uint32_t parameter;
  deg_dtype dtype;
  uint32_t shape, fill; // nodes
  uint32_t grain, pieces, written;
} deg_buffer_entry;

typedef struct {
  uint32_t buffer, piece, writable;
} deg_binding_entry;

typedef struct {
  uint32_t slot, is_real;
} deg_word_entry;

typedef struct {
  uint32_t subgroup, shader;
} deg_form_entry;

typedef struct {
  const char *name;
  const uint32_t *words;
  size_t bytes;
} deg_shader_entry;

typedef struct {
  deg_span counts; // nodes, in deg_operands
  uint32_t iterations;
  deg_span words, bindings, forms;
  uint32_t exact_subgroup;
} deg_dispatch_entry;

enum { DEG_DISPATCH, DEG_BRANCH, DEG_CHOICE, DEG_REPEAT };

typedef struct {
  uint32_t kind;
  uint32_t value; // a node: the count of workgroups or of repeats, or a guard
  uint32_t which; // the dispatch, or the counter's slot
  deg_span steps;
} deg_step_entry;

typedef struct {
  uint32_t serves;
  deg_span types, checks, buffers, steps;
} deg_variant_entry;

typedef struct {
  const char *name;
  uint32_t slots;
  deg_span parameters, rules;
  deg_span variants;         // the most specialised first
  uint32_t unbuilt, rebuild; // nodes: the refusal of a call that no variant serves, and a command for these very sizes
} deg_kernel_entry;

// Each byte of a plane is the bitwise or of `moves` moves. Those repeat after `period` bytes.
typedef struct {
  uint32_t start, size, moves, period, first_move;
} deg_plane_entry;

typedef struct {
  uint32_t at, down, mask, up;
} deg_move_entry;

typedef struct {
  const char *format;
  int64_t width;
  size_t block_bytes, packed_bytes, span_bytes;
  deg_span planes;
} deg_row_entry;

// The member of a struct of features. A type of 0 is VkPhysicalDeviceFeatures.
typedef struct {
  uint32_t type, member;
} deg_feature_entry;

typedef struct {
  const char *dtype;
  uint32_t component, size, columns;
} deg_matrix_entry;

// `firsts` has the first thread's elements of the two operands and of the sums, and then -1.
enum { DEG_PROBED_ELEMENTS = 16 };
typedef struct {
  uint32_t probe, across, vector;
  int16_t firsts[3][DEG_PROBED_ELEMENTS];
} deg_layout_entry;

typedef struct {
  const char *name, *device;
  uint32_t vendor, api_version, threads, shared_bytes, buffers, subgroup, exact_subgroup, binding_bytes;
} deg_target_entry;
