id: expense
description: Starts with `employee`, `amount` and `deadline`.
nodes:
  start: {nodeType: START}
  find_approvers: {nodeType: TASK, config: {taskType: find_approvers, resultVariable: approvers}}

  review:
    nodeType: STATE
    config: {assignee: {var: approvers.manager}, resultVariable: comment}
  review_daily: {nodeType: EVENT, eventType: TIMER, attachedToNodeID: review, config: {timerCycle: R/P1D}}
  remind: {nodeType: TASK, config: {taskType: remind_manager}}
  reminded: {nodeType: END}
  review_late: &deadline
    nodeType: EVENT
    eventType: TIMER
    attachedToNodeID: review
    cancelActivity: true
    config: {timerDate: {var: deadline}}

  rework:
    nodeType: STATE
    config: {assignee: {var: employee}, resultVariable: revision}
  rework_late: {<<: *deadline, attachedToNodeID: rework}
  revise:
    nodeType: GATEWAY
    gatewayType: XOR
    mode: SPLIT
    effects: [{set: {amount: {var: revision.amount}}}]

  size: {nodeType: GATEWAY, gatewayType: XOR, mode: SPLIT}
  directors:
    nodeType: SUBPROCESS
    config:
      children:
        - definitionID: director-vote
          forEach: approvers.directors
          itemVariable: director
          formMap: {employee: employee, amount: amount}
          output: director
      join: 2
      cancelRemaining: true
      resumeAction: carried
      onUnmet: lost
      resultVariable: approved_by
  directors_late: {<<: *deadline, attachedToNodeID: directors}

  pay: {nodeType: TASK, config: {taskType: pay, resultVariable: payment}}
  paid: {nodeType: END}
  rejected: {nodeType: END, config: {errorCode: REJECTED}}
  withdrawn: {nodeType: END, config: {errorCode: WITHDRAWN}}
  expired: {nodeType: END, config: {errorCode: EXPIRED}}

edges:
  - {sourceNodeID: start, destinationNodeID: find_approvers}
  - {sourceNodeID: find_approvers, destinationNodeID: review}

  - {sourceNodeID: review, destinationNodeID: size, action: approve}
  - {sourceNodeID: review, destinationNodeID: rework, action: return}
  - {sourceNodeID: review, destinationNodeID: rejected, action: reject}
  - {sourceNodeID: review_daily, destinationNodeID: remind}
  - {sourceNodeID: remind, destinationNodeID: reminded}
  - {sourceNodeID: review_late, destinationNodeID: expired}

  - sourceNodeID: rework
    destinationNodeID: revise
    action: resubmit
    condition: {">": [{var: [revision.amount, 0]}, 0]}
  - {sourceNodeID: rework, destinationNodeID: withdrawn, action: withdraw}
  - {sourceNodeID: rework_late, destinationNodeID: expired}
  - {sourceNodeID: revise, destinationNodeID: review, isDefault: true}

  - {sourceNodeID: size, destinationNodeID: directors, condition: {">": [{var: amount}, 5000]}}
  - {sourceNodeID: size, destinationNodeID: pay, isDefault: true}
  - {sourceNodeID: directors, destinationNodeID: pay, action: carried}
  - {sourceNodeID: directors, destinationNodeID: rejected, action: lost}
  - {sourceNodeID: directors_late, destinationNodeID: expired}
  - {sourceNodeID: pay, destinationNodeID: paid}
