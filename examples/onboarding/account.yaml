id: account
nodes:
  start: {nodeType: START}
  create: {nodeType: TASK, config: {taskType: create_account, resultVariable: login}}
  end: {nodeType: END}
edges:
  - {sourceNodeID: start, destinationNodeID: create}
  - {sourceNodeID: create, destinationNodeID: end}
