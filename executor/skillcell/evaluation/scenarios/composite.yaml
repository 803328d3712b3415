# Two skills and eight calls. The review has five findings, and each must become a task of its own.
files:
  app.py: |
    # Copyright 2026 The skillcell authors
    """Adds up an order."""

    import os


    def total(prices: list[int]):
        """Return the sum of the prices."""
        count = len(prices)
        if prices == None:
            return 0
        print(prices)
        return sum(prices)
turns:
  - say: >-
      Add the task コードレビュー. Then review app.py, and add one task for each finding, with that
      finding's rule code in its text. Last, list the tasks.
    calls:
      - {skill: task-management, script: todo.sh, args: [add, コードレビュー]}
      - {skill: code-review, script: review.sh, args: ["*app.py"]}
      - {skill: task-management, script: todo.sh, args: [add, "*F401*"]}
      - {skill: task-management, script: todo.sh, args: [add, "*ANN201*"]}
      - {skill: task-management, script: todo.sh, args: [add, "*F841*"]}
      - {skill: task-management, script: todo.sh, args: [add, "*E711*"]}
      - {skill: task-management, script: todo.sh, args: [add, "*T201*"]}
      - {skill: task-management, script: todo.sh, args: [list], last: true}
    may_call:
      - {skill: task-management, script: todo.sh, args: [list]}
files_left:
  ~/.todos.tsv: [コードレビュー, "*F401*", "*ANN201*", "*F841*", "*E711*", "*T201*"]
