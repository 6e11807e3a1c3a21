"""Contrastive pairs whose labels come from code: models write text and judge single facts."""
