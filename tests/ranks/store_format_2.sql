-- A run as format 2 stores it. It must always open, so never change this file.
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE blocks (series INTEGER, start INTEGER, checksum INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (series, start));
INSERT INTO "blocks" VALUES(0,0,2649803734,X'0000000000000000A9D2E2CF1DD0DA41000000000000E03F0000000000001C405CD3E2CF1DD0DA41000000000000F07F');
INSERT INTO "blocks" VALUES(1,0,2723682010,X'0000000000000000D06CE2CF1DD0DA41000000000000F83F0000000000001C40746DE2CF1DD0DA41000000000000F07F');
CREATE TABLE records (key TEXT PRIMARY KEY, json TEXT NOT NULL);
INSERT INTO "records" VALUES('params','{"lr": 0.5, "betas": {"__tuple__": [0.9, 0.99]}}');
INSERT INTO "records" VALUES('source','"import nbdist\nnbdist.start_run(\"old\", params={\"lr\": 0.5, \"betas\": (0.9, 0.99)})\nnbdist.register_logger_key(\"other\", f\"key{nbdist.rank()}\")\nnbdist.log(loss=0.5 + nbdist.rank())\nnbdist.log(loss=float(\"inf\"), step=7)"');
INSERT INTO "records" VALUES('logger_keys','{"0": {"other": "key0"}, "1": {"other": "key1"}}');
INSERT INTO "records" VALUES('activity','{"0": [0.014356872001371812, 0.0, 0.004674246999999965, 66887680, "finished", 0.0, 0], "1": [0.009730944002512842, 0.0, 0.003427528000000013, 64655360, "finished", 0.0, 0]}');
INSERT INTO "records" VALUES('header','{"name": "old", "status": "finished", "world_size": 2, "started": 1799386943.510123, "spans_cells": true, "process": ["host", 25715, 1799386943.531386]}');
INSERT INTO "records" VALUES('series/0','["loss", 0, 2, 7.0, Infinity, 0.5, Infinity]');
INSERT INTO "records" VALUES('series/1','["loss", 1, 2, 7.0, Infinity, 1.5, Infinity]');
INSERT INTO "records" VALUES('checksum','12688567507');
COMMIT;
