"""What schedules are made of: placing rows, loading operands, running products, folding and carrying states."""
