"""Colorful Prompt Tuning: tint regions, then ask a vision-language model for an object's colour."""
