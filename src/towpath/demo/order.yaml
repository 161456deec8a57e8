id: demo-order
name: Order
nodes:
  placed: {nodeType: START, name: Order placed}
  large: {nodeType: GATEWAY, gatewayType: XOR, mode: SPLIT, name: "Large order?"}
  check:
    nodeType: TASK
    name: Check for fraud
    config: {taskType: demo.check_fraud, resultVariable: risk}
  checked: {nodeType: GATEWAY, gatewayType: XOR, mode: JOIN}
  prepare: {nodeType: GATEWAY, gatewayType: AND, mode: SPLIT, joinNodeID: ready, name: Prepare order}
  charge:
    nodeType: TASK
    name: Charge card
    config: {taskType: demo.charge_card, payloadVariables: [amount], resultVariable: receipt}
  pack:
    nodeType: TASK
    name: Pack items
    config: {taskType: demo.pack_items, resultVariable: packed}
  slow:
    nodeType: EVENT
    eventType: TIMER
    name: Packing is slow
    attachedToNodeID: pack
    cancelActivity: false
    config: {timerDuration: PT0.7S}
  remind:
    nodeType: TASK
    name: Remind warehouse
    config: {taskType: demo.remind_warehouse, resultVariable: reminded}
  reminded: {nodeType: END, name: Reminder sent}
  ready: {nodeType: GATEWAY, gatewayType: AND, mode: JOIN, splitNodeID: prepare, name: Paid and packed}
  courier:
    nodeType: TASK
    name: Book courier
    config: {taskType: demo.book_courier, resultVariable: tracking}
  no_courier:
    nodeType: EVENT
    eventType: ERROR
    name: No courier
    attachedToNodeID: courier
    cancelActivity: true
    config: {errorCode: NO_COURIER}
  post:
    nodeType: TASK
    name: Send by post
    config: {taskType: demo.send_by_post, resultVariable: tracking}
  shipped: {nodeType: END, name: Order shipped}
edges:
  - {sourceNodeID: placed, destinationNodeID: large}
  - {sourceNodeID: large, destinationNodeID: check, condition: {">": [{var: amount}, 500]}}
  - {sourceNodeID: large, destinationNodeID: checked, isDefault: true}
  - {sourceNodeID: check, destinationNodeID: checked}
  - {sourceNodeID: checked, destinationNodeID: prepare}
  - {sourceNodeID: prepare, destinationNodeID: charge}
  - {sourceNodeID: prepare, destinationNodeID: pack}
  - {sourceNodeID: slow, destinationNodeID: remind}
  - {sourceNodeID: remind, destinationNodeID: reminded}
  - {sourceNodeID: charge, destinationNodeID: ready}
  - {sourceNodeID: pack, destinationNodeID: ready}
  - {sourceNodeID: ready, destinationNodeID: courier}
  - {sourceNodeID: courier, destinationNodeID: shipped}
  - {sourceNodeID: no_courier, destinationNodeID: post}
  - {sourceNodeID: post, destinationNodeID: shipped}
