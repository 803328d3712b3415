# One script, called once with the right argument.
files:
  app.py: |
    import os
turns:
  - say: Review app.py
    calls:
      - {skill: code-review, script: review.sh, args: ["*app.py"], prints: [F401]}
files_left:
  app.py: [import os]
