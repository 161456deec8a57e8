id: onboarding
description: Starts with `hire` and a list of `systems`.
nodes:
  start: {nodeType: START}
  send_contract: {nodeType: TASK, config: {taskType: send_contract}}
  signature:
    nodeType: WAIT
    config: {timeout: P7D, onResolve: answered, onTimeout: silent, resultVariable: answer}
  decision: {nodeType: GATEWAY, gatewayType: XOR, mode: SPLIT}
  prepare:
    nodeType: SUBPROCESS
    config:
      children:
        - {definitionID: equipment, formMap: {hire: hire}, output: laptop}
        - {definitionID: account, forEach: systems, itemVariable: system, formMap: {hire: hire}, output: login}
      resultVariable: issued
  welcome: {nodeType: TASK, config: {taskType: welcome}}
  ready: {nodeType: END}
  declined: {nodeType: END, config: {errorCode: DECLINED}}
  unanswered: {nodeType: END, config: {errorCode: UNANSWERED}}
edges:
  - {sourceNodeID: start, destinationNodeID: send_contract}
  - {sourceNodeID: send_contract, destinationNodeID: signature}
  - {sourceNodeID: signature, destinationNodeID: decision, action: answered}
  - {sourceNodeID: signature, destinationNodeID: unanswered, action: silent}
  - {sourceNodeID: decision, destinationNodeID: prepare, condition: {"===": [{var: [answer.signed, false]}, true]}}
  - {sourceNodeID: decision, destinationNodeID: declined, isDefault: true}
  - {sourceNodeID: prepare, destinationNodeID: welcome}
  - {sourceNodeID: welcome, destinationNodeID: ready}
