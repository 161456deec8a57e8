id: director-vote
description: Succeeds if its `director` approves, and fails otherwise.
nodes:
  start: {nodeType: START}
  vote: {nodeType: STATE, config: {assignee: {var: director}}}
  daily: {nodeType: EVENT, eventType: TIMER, attachedToNodeID: vote, config: {timerCycle: R/P1D}}
  remind: {nodeType: TASK, config: {taskType: remind_director}}
  reminded: {nodeType: END}
  approved: {nodeType: END}
  rejected: {nodeType: END, config: {errorCode: REJECTED}}
edges:
  - {sourceNodeID: start, destinationNodeID: vote}
  - {sourceNodeID: vote, destinationNodeID: approved, action: approve}
  - {sourceNodeID: vote, destinationNodeID: rejected, action: reject}
  - {sourceNodeID: daily, destinationNodeID: remind}
  - {sourceNodeID: remind, destinationNodeID: reminded}
