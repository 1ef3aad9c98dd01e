"""ATR++ with compound questions, with several edges from a record, or as a trace of tool calls."""
