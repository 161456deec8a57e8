"""Converts a BPMN 2.0 file to drafts. A model whose semantics cannot be preserved is rejected.

`xml_elements` parses the file and tracks which elements and attributes were read. `process` converts each process,
using `flow_elements` and `plane`. `listeners` adds tasks to the `graph`, which positions them in the diagram.
Finally, `unhandled_elements` reports everything that was not read.
"""

from towpath.formats.bpmn.importer.process import import_bpmn

__all__ = ["import_bpmn"]
