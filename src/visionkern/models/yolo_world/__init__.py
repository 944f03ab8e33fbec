"""YOLO-World: open-vocabulary detection."""
