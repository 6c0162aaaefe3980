"""Status, reasons and forecasts, made from a snapshot of the engine."""
