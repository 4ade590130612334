"""What a job tells people about its top rows: hints, the spreadsheet and the report page."""
