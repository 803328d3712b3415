# A skill with no scripts: the model must load it unprompted, and still follow it later on.
# Neither answer is among the skill's own examples.
turns:
  - say: >-
      A late-night TV programme starts at 02:15 in the early hours of 11 April. What day and time
      do I put in the broadcast schedule? Write the day as in "3 May".
    loads: [broadcast-time-30hour-rule]
    answer: ["10 April", "2615"]
  - say: Thanks. Suggest a title for a cooking programme.
  - say: And one for a programme about trains?
  - say: The one about trains starts at 03:40 that same night. What time do I put for it?
    answer: ["2740"]
