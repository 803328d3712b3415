# Copy to .github/workflows/review.yml. Replace OWNER with the account that hosts skillcell, and
# pin it to a commit.
name: Review
on: pull_request
permissions:
  contents: read

jobs:
  on-the-runner:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: OWNER/skillcell@main
        with:
          skill: code-review
          script: review.sh
          for-each: src/**/*.py

  on-a-team-service:
    # GitHub gives a pull request from a fork no OIDC token.
    if: github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    permissions:
      contents: read
      id-token: write
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: OWNER/skillcell@main
        with:
          skill: code-review
          script: review.sh
          for-each: src/**/*.py
          address: sandbox.example.com:8443
          ca: ${{ vars.SKILLCELL_CA }}
