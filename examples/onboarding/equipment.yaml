id: equipment
nodes:
  start: {nodeType: START}
  hand_over: {nodeType: STATE, config: {candidateGroups: [it-desk], resultVariable: laptop}}
  end: {nodeType: END}
edges:
  - {sourceNodeID: start, destinationNodeID: hand_over}
  - {sourceNodeID: hand_over, destinationNodeID: end, action: issue, condition: {"!!": {var: laptop}}}
