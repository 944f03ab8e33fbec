"""Training data from captions: phrases, boxes, rescoring and agreement."""
