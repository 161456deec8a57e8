"""Computes the layout of a definition and renders it as SVG in BPMN notation."""
