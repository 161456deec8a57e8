id: order
nodes:
  start: {nodeType: START}
  paid: {nodeType: EVENT, eventType: MESSAGE, config: {messageName: paid, correlationKey: order_id}}
  ship: {nodeType: TASK, config: {taskType: ship}}
  end: {nodeType: END}
edges:
  - {sourceNodeID: start, destinationNodeID: paid}
  - {sourceNodeID: paid, destinationNodeID: ship}
  - {sourceNodeID: ship, destinationNodeID: end}
