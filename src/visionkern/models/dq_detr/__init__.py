"""DQ-DETR: from an image and a caption to scored pairs of a box and a phrase."""
