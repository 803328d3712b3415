# Copy into .gitlab-ci.yml. In the project's CI/CD variables, set SKILLCELL_SOURCE to where pip can
# get skillcell, such as git+https://…/skillcell@COMMIT, and the file variable SKILLCELL_CA_FILE to
# the service's ca.pem. On a runner with Docker of its own, leave out the address and the token.
review:
  image: python:3.15
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
  variables:
    SKILLCELL_ADDRESS: sandbox.example.com:8443
  id_tokens:
    SKILLCELL_TOKEN:
      aud: https://sandbox.example.com
  before_script:
    - (cd / && pip install --quiet "$SKILLCELL_SOURCE")
  script:
    # Names go from git to the script as arguments, never through a shell. With nothing shared, the
    # script would see no file; with `--share .` it sees the checkout, but not .git and its token.
    - >-
      git ls-files -z '*.py' |
      xargs -0 -r -n 1 skillcell run code-review review.sh --share . --home none --no-network --
