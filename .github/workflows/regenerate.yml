# Regenerates the client from Sume's live document, and opens a pull request if it has drifted.
# The repository must allow it: Settings > Actions > "Allow GitHub Actions to create pull requests".
name: Regenerate

on:
  schedule:
    - cron: "17 5 * * 1"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

concurrency: regenerate

jobs:
  regenerate:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          # The generated code is imported before anyone has read it, so leave no token on disk.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install nox

      # With --spec, a host that cannot be reached fails the job. It must not look like "no drift".
      - name: Regenerate
        run: nox -s regenerate -- --spec https://api.sume.com/reference/json --report "$RUNNER_TEMP/drift.md"

      - uses: actions/upload-artifact@v6
        with:
          name: drift-report
          path: ${{ runner.temp }}/drift.md

      - name: Open or update the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          RUN_URL: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
        run: |
          git add codegen/snapshot.json codegen/names.lock codegen/openapi.normalized.json docs/reference.md sume_client
          if git diff --cached --quiet; then
            echo "No drift."
            exit 0
          fi

          git config user.name "github-actions[bot]"
          git config user.email "41898282+github-actions[bot]@users.noreply.github.com"
          git switch -c regenerate
          git commit -m "Regenerate from Sume's live document" -m "The drift report: $RUN_URL"
          gh auth setup-git
          git push --force origin regenerate

          # A pull request's body holds 65,536 characters. The changes about money come first in the report.
          body="$RUNNER_TEMP/body.md"
          awk '{ size += length + 1 } size < 60000' "$RUNNER_TEMP/drift.md" > "$body"
          printf '\nThe whole report is an artifact of %s\n' "$RUN_URL" >> "$body"
          if [ -n "$(gh pr list --head regenerate --json number --jq '.[].number')" ]; then
            gh pr edit regenerate --body-file "$body"
          else
            gh pr create --head regenerate --title "Regenerate from Sume's live document" --body-file "$body"
          fi
