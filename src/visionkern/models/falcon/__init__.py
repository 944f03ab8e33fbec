"""Falcon Perception and Falcon OCR: one transformer over image patches and text."""
