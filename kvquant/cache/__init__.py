"""The stateful cache: its sequences, their pages, its steps and its byte report. It is built on `ops`."""
