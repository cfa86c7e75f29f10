-- A run as format 1 stores it. It must always open, so never change this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE headers (writer INTEGER PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "headers" VALUES(0,'{"name": "old", "status": "finished", "source": "import nbdist\nnbdist.start_run(\"old\", params={\"lr\": 0.5, \"betas\": (0.9, 0.99)})\nnbdist.register_logger_key(\"other\", f\"key{nbdist.rank()}\")\nnbdist.log(loss=0.5 + nbdist.rank())\nnbdist.log(loss=float(\"inf\"), step=7)", "world_size": 2, "started": 1798898449.098027, "spans_cells": true, "params": {"lr": 0.5, "betas": {"__tuple__": [0.9, 0.99]}}, "logger_keys": {"0": {"other": "key0"}}, "activity": {"0": [0.0037978719992679544, 0.0, 0.0034848659999999754, 57274368, "finished"]}, "process": ["host", 8645]}');
INSERT INTO "headers" VALUES(1,'{"name": "old", "status": "finished", "source": "", "world_size": 2, "started": 1798898449.098027, "spans_cells": true, "params": {"lr": 0.5, "betas": {"__tuple__": [0.9, 0.99]}}, "logger_keys": {"1": {"other": "key1"}}, "activity": {"1": [0.003975115001594531, 0.0, 0.0037082079999999906, 57286656, "finished"]}, "process": ["host", 8646]}');
CREATE TABLE points (metric TEXT, rank INTEGER, block INTEGER, data BLOB NOT NULL, PRIMARY KEY (metric, rank, block));
INSERT INTO "points" VALUES('loss',0,0,X'00000000000000007D5746C440CEDA41000000000000E03F0000000000001C40158F46C440CEDA41000000000000F07F');
INSERT INTO "points" VALUES('loss',1,0,X'0000000000000000595746C440CEDA41000000000000F83F0000000000001C408E9046C440CEDA41000000000000F07F');
COMMIT;
