BEGIN TRANSACTION;
CREATE TABLE agent_data (
  job VARCHAR(32) NOT NULL,
  kind VARCHAR(16) NOT NULL,
  value JSON NOT NULL,
  PRIMARY KEY (job, kind),
  FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
CREATE TABLE alembic_version (
  version_num VARCHAR(32) NOT NULL,
  CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0004');
CREATE TABLE jobs (
  serial INTEGER NOT NULL,
  id VARCHAR(32) NOT NULL,
  name TEXT NOT NULL,
  state VARCHAR(16) NOT NULL,
  spec JSON NOT NULL,
  created_at DATETIME NOT NULL,
  finished_at DATETIME,
  elapsed DOUBLE NOT NULL,
  trials JSON NOT NULL,
  done INTEGER NOT NULL,
  sampled INTEGER NOT NULL,
  best_reward DOUBLE,
  best_level INTEGER NOT NULL,
  result JSON,
  paused_in VARCHAR(16),
  error TEXT,
  data JSON,
  hardware JSON,
  latency_model JSON,
  data_roots JSON NOT NULL,
  PRIMARY KEY (serial),
  UNIQUE (id)
);
INSERT INTO "jobs" VALUES(1,'ac1dc348e8','set','completed','{"name": null, "preset": null, "trainer": "nasmith", "data": {"path": "/srv/nasmith/root/set", "name": null, "size": null, "photo_size": null, "size_factor": 1, "task": null, "ignore": null, "val_fraction": 0.1, "test_fraction": 0.1, "split_seed": 0, "exif": "auto"}, "space": {"name": "nsc", "max_layers": 23, "skeleton": "cifar", "width": 32, "repeats": 2, "fill": null}, "agent": {"name": "random"}, "budget": {"trials": 3, "time": null}, "limits": {"params": null, "macs": null, "latency_ms": null, "device": "cpu"}, "proxy": {"images": 100, "epochs": 8, "val_images": 100, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.0, "augment": {"flip": true, "shift": 0.0, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "space": {"width": 16, "repeats": 1}, "cache_gb": 4}, "halving": {"levels": 1, "factor": 4}, "final": {"images": 100, "epochs": null, "val_images": 100, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.1, "augment": {"flip": true, "shift": 0.1, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "enabled": true, "baselines": "one", "time": null, "slice": 60}, "max_work": 3375000000, "reward": {"metric": "accuracy", "scale": 1, "macs_weight": null, "density_weight": 0}, "train": null, "queue": [], "warm_start": null, "gpu": false, "seed": 0}','2027-01-04 21:31:35.369499','2027-01-04 21:31:35.786743',0.0,'{"completed": 5}',3,3,0.96,1,'{"metric": "accuracy", "verdict": "better", "summary": "The winner beats resnet: +16.0 points of test accuracy (95% interval +8.3 to +23.0).", "models": [{"label": "winner", "trial": "ac1dc348e8-4", "params": 4602594, "macs": 937265152, "latency_ms": 1.5, "epochs": 5.0, "score": 0.96, "interval": [0.8981669180983965, 0.9877978590236817], "per_class": [0.96, 0.96], "lead": null, "lead_interval": null, "over_limits": null, "exits": []}, {"label": "resnet", "trial": "ac1dc348e8-5", "params": 1000000000, "macs": 1, "latency_ms": null, "epochs": 5.0, "score": 0.8, "interval": [0.7100290626052745, 0.8677740529091242], "per_class": [0.8, 0.8], "lead": 0.15999999999999992, "lead_interval": [0.08335511356033523, 0.2303703766357432], "over_limits": null, "exits": []}], "task": "classification", "others": []}',NULL,NULL,'{"task": "classification", "format": "folders", "classes": ["a", "b"], "splits": {"train": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "val": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "test": {"images": 100, "boxes": 0, "per_class": [50, 50]}}, "repairs": [], "notes": [], "size": [32, 32], "photographs": false, "white": 65535, "flip": true, "box_fit": null, "model_labelled_by": null, "others": [], "fingerprint": "f"}','{"device": "cpu", "name": "test", "bf16": false}','null','["/srv/nasmith/root", "/srv/nasmith/uploads"]');
INSERT INTO "jobs" VALUES(2,'b902f26ab0','choices','running','{"name": null, "preset": null, "trainer": "external", "data": null, "space": {"name": "choices", "decisions": {"a": [0, 1, 2, 3], "b": [0, 1, 2, 3], "c": [0, 1, 2, 3], "d": [0, 1, 2, 3]}}, "agent": {"name": "random"}, "budget": {"trials": 4, "time": null}, "limits": {"params": null, "macs": null, "latency_ms": null, "device": "cpu"}, "proxy": {"images": null, "epochs": null, "val_images": null, "batch_size": null, "optimizer": null, "lr": null, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.0, "augment": {"flip": null, "shift": null, "zoom": null, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "space": null, "cache_gb": 4}, "halving": {"levels": 1, "factor": 4}, "final": {"images": null, "epochs": null, "val_images": null, "batch_size": null, "optimizer": null, "lr": null, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.1, "augment": {"flip": null, "shift": null, "zoom": null, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "enabled": false, "baselines": null, "time": null, "slice": 60}, "max_work": null, "reward": {"metric": null, "scale": 1, "macs_weight": null, "density_weight": 0}, "train": null, "queue": [], "warm_start": null, "gpu": false, "seed": 0}','2027-01-04 21:31:35.804964',NULL,0.0,'{"completed": 2, "running": 1}',2,3,2.0,0,'null',NULL,NULL,'null','null','null','[]');
INSERT INTO "jobs" VALUES(3,'516bcea24f','set','completed','{"name": null, "preset": null, "trainer": "nasmith", "data": {"path": "/srv/nasmith/root/set", "name": null, "size": null, "photo_size": null, "size_factor": 1.0, "task": "all", "ignore": null, "val_fraction": 0.1, "test_fraction": 0.1, "split_seed": 0, "exif": "auto"}, "space": {"name": "fbnetv5", "backbone": "fbnetv3_b.ra2_in1k", "pretrained": false, "weights": null, "backbone_layers": 2, "size": null, "resolution": 1.0, "width": 64, "stacks": 1, "head_depth": 2, "levels": 5, "phi": 0.0, "lite": false, "anytime": false, "dropblock": 0.0, "anchor_scale": null, "anchor_ratios": null, "paper": false, "stages": 3}, "agent": {"name": "supernet", "algorithm": "reinforce", "steps": null, "warm_up": 0.4, "rate": 3.0, "cost_share": 0.5, "cost_weight": 2.0}, "budget": {"trials": null, "time": 100.0}, "limits": {"params": null, "macs": null, "latency_ms": null, "device": "cpu"}, "proxy": {"images": 100, "epochs": null, "val_images": 100, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.0, "augment": {"flip": true, "shift": 0.1, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": "trained", "backbone_factor": 0.02, "space": {}, "cache_gb": 4}, "halving": {"levels": 1, "factor": 4}, "final": {"images": 100, "epochs": null, "val_images": 100, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.1, "augment": {"flip": true, "shift": 0.1, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": "trained", "backbone_factor": 0.02, "enabled": true, "baselines": "one", "time": 45.0, "slice": 60}, "max_work": 75000000, "reward": {"metric": "accuracy", "scale": 1, "macs_weight": null, "density_weight": 0}, "train": null, "queue": [], "warm_start": null, "gpu": false, "seed": 0}','2027-01-04 21:31:35.893945','2027-01-04 21:31:36.882031',90.0,'{"completed": 5}',2,2,0.0,1,'{"metric": "accuracy", "verdict": null, "summary": "Test accuracy is 100.0%.", "models": [{"label": "winner", "trial": "516bcea24f-4", "params": 1, "macs": 1, "latency_ms": null, "epochs": 1.0, "score": 1.0, "interval": [0.36468976319126545, 1.0], "per_class": [0.25, 0.25], "lead": null, "lead_interval": null, "over_limits": null, "exits": []}], "task": "classification", "others": [{"metric": "miou", "verdict": null, "summary": "Validation mIoU is 25.0%. That is agreement with a teacher: model-labelled data gives no test score.", "models": [{"label": "winner", "trial": "516bcea24f-5", "params": 1, "macs": 1, "latency_ms": null, "epochs": 1.0, "score": 0.25, "interval": [0.0, 0.8853102368087346], "per_class": [0.25, 0.25], "lead": null, "lead_interval": null, "over_limits": null, "exits": []}], "task": "segmentation", "others": []}]}',NULL,NULL,'{"task": "classification", "format": "folders", "classes": ["a", "b"], "splits": {"train": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "val": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "test": {"images": 100, "boxes": 0, "per_class": [50, 50]}}, "repairs": [], "notes": [], "size": [32, 32], "photographs": false, "white": 65535, "flip": true, "box_fit": null, "model_labelled_by": null, "others": [{"task": "segmentation", "format": "folders", "classes": ["a", "b"], "splits": {"train": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "val": {"images": 100, "boxes": 0, "per_class": [50, 50]}, "test": {"images": 100, "boxes": 0, "per_class": [50, 50]}}, "repairs": [], "notes": [], "size": [32, 32], "photographs": false, "white": 65535, "flip": true, "box_fit": null, "model_labelled_by": "a model", "others": [], "fingerprint": "f"}], "fingerprint": "f"}','{"device": "cpu", "name": "test", "bf16": false}','null','["/srv/nasmith/root", "/srv/nasmith/uploads"]');
CREATE TABLE trials (
  job VARCHAR(32) NOT NULL,
  number INTEGER NOT NULL,
  state VARCHAR(16) NOT NULL,
  encoding JSON NOT NULL,
  "key" TEXT NOT NULL,
  level INTEGER NOT NULL,
  parent VARCHAR(64),
  role VARCHAR(16) NOT NULL,
  label TEXT,
  space JSON,
  seed BIGINT NOT NULL,
  reward DOUBLE,
  metrics JSON NOT NULL,
  test_metrics JSON,
  hits JSON,
  epochs DOUBLE,
  params BIGINT,
  macs BIGINT,
  latency_ms DOUBLE,
  latency_measured BOOLEAN NOT NULL,
  cached BOOLEAN NOT NULL,
  note JSON,
  error TEXT,
  lost_leases INTEGER NOT NULL,
  lease VARCHAR(64),
  lease_seconds DOUBLE,
  started_at DATETIME,
  finished_at DATETIME,
  sequence INTEGER, spread JSON, task VARCHAR(16), curve JSON,
  PRIMARY KEY (job, number),
  FOREIGN KEY(job) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "trials" VALUES('ac1dc348e8',1,'completed','[[1, 4, 0, 0, 0], [2, 3, 1, 1, 0], [3, 3, 3, 1, 0], [4, 1, 3, 1, 0], [5, 2, 1, 2, 0], [6, 3, 3, 2, 0], [7, 3, 3, 4, 0], [8, 3, 3, 5, 0], [9, 7, 0, 0, 0]]','cf19e10f13beef57c2355123',0,NULL,'search',NULL,'null',0,1.0,'{}','null','null',NULL,1743842,396724352,NULL,0,0,'null',NULL,0,'eabd3c34bb49e6f06b19568af56bbe49',3600.0,'2027-01-04 21:31:35.509125','2027-01-04 21:31:35.529876',1,'null',NULL,'null');
INSERT INTO "trials" VALUES('ac1dc348e8',2,'completed','[[1, 3, 3, 0, 0], [2, 2, 3, 1, 0], [3, 3, 1, 2, 0], [4, 2, 1, 1, 0], [5, 5, 0, 3, 4], [6, 3, 3, 2, 0], [7, 3, 3, 5, 0], [8, 3, 3, 4, 0], [9, 1, 5, 3, 0], [10, 5, 0, 3, 6], [11, 4, 0, 9, 0], [12, 2, 1, 3, 0], [13, 7, 0, 0, 0]]','fa6b94bdf318a5de3b3c4155',0,NULL,'search',NULL,'null',0,2.0,'{}','null','null',NULL,7776610,905806080,NULL,0,0,'null',NULL,0,'fea60589edcbcde3f8f805da0c649841',3600.0,'2027-01-04 21:31:35.550579','2027-01-04 21:31:35.564380',2,'null',NULL,'null');
INSERT INTO "trials" VALUES('ac1dc348e8',3,'completed','[[1, 2, 1, 0, 0], [2, 1, 5, 1, 0], [3, 1, 3, 1, 0], [4, 3, 3, 1, 0], [5, 4, 0, 2, 0], [6, 6, 0, 1, 5], [7, 7, 0, 0, 0]]','007da4828b9a5aadb7223bcd',0,NULL,'search',NULL,'null',0,3.0,'{}','null','null',NULL,4602594,937265152,NULL,0,0,'null',NULL,0,'9ff4b78bad82146f801f3cc7e63e49ac',3600.0,'2027-01-04 21:31:35.579043','2027-01-04 21:31:35.593360',3,'null',NULL,'null');
INSERT INTO "trials" VALUES('ac1dc348e8',4,'completed','[[1, 2, 1, 0, 0], [2, 1, 5, 1, 0], [3, 1, 3, 1, 0], [4, 3, 3, 1, 0], [5, 4, 0, 2, 0], [6, 6, 0, 1, 5], [7, 7, 0, 0, 0]]','007da4828b9a5aadb7223bcd',1,'ac1dc348e8-3','winner','winner','null',0,0.96,'{}','{"accuracy": 0.96}','["ffffffffffff", "ffffffffffff"]',5.0,4602594,937265152,1.5,1,0,'null',NULL,0,'2b02e9dd1b7185d2b1aaf9f0dd56a675',3600.0,'2027-01-04 21:31:35.680032','2027-01-04 21:31:35.723874',4,'null',NULL,'null');
INSERT INTO "trials" VALUES('ac1dc348e8',5,'completed','{"family": "resnet"}','resnet',1,NULL,'baseline','resnet','{"name": "handmade"}',0,0.8,'{}','{"accuracy": 0.8}','["ffffffffff", "ffffffffff"]',5.0,1000000000,1,NULL,0,0,'null',NULL,0,'a37ac1d7caa4c01f05d6623e51d11515',3600.0,'2027-01-04 21:31:35.735724','2027-01-04 21:31:35.753067',5,'null',NULL,'null');
INSERT INTO "trials" VALUES('b902f26ab0',1,'completed','{"a": 3, "b": 3, "c": 2, "d": 0}','0fdd079b13975f9713c47e44',0,NULL,'search',NULL,'null',0,1.0,'{}','null','null',NULL,NULL,NULL,NULL,0,0,'null',NULL,0,'4b38b775fb13a0d719610849c8515f18',3600.0,'2027-01-04 21:31:35.819054','2027-01-04 21:31:35.827531',1,'null',NULL,'[[0.5, 2.1], [1.0, 1.4]]');
INSERT INTO "trials" VALUES('b902f26ab0',2,'completed','{"a": 2, "b": 2, "c": 3, "d": 1}','6649695969ad7da58b965a23',0,NULL,'search',NULL,'null',0,2.0,'{}','null','null',NULL,NULL,NULL,NULL,0,0,'null',NULL,0,'6fae29fbf0d5d23d504c1e644d49108e',3600.0,'2027-01-04 21:31:35.840954','2027-01-04 21:31:35.849786',2,'null',NULL,'[[0.5, 2.1], [1.0, 1.4]]');
INSERT INTO "trials" VALUES('b902f26ab0',3,'running','{"a": 1, "b": 1, "c": 3, "d": 0}','ef1876cca41c82882112a3a2',0,NULL,'search',NULL,'null',0,NULL,'{}','null','null',NULL,NULL,NULL,NULL,0,0,'null',NULL,0,'0703930eb9dbfe2b7dbe0b2e5554decf',3600.0,'2027-01-04 21:31:35.869038',NULL,NULL,'null',NULL,'null');
INSERT INTO "trials" VALUES('516bcea24f',1,'completed','[[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]','supernet',0,NULL,'supernet',NULL,'null',0,NULL,'{}','null','null',NULL,NULL,NULL,NULL,0,0,'{"done": [0.5], "tasks": {"classification": [[[0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5]]], "segmentation": [[[0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5]]]}}',NULL,0,'5317c6287e6e93c08e6bc840eebe9573',3600.0,'2027-01-04 21:31:36.475616','2027-01-04 21:31:36.607508',1,'null',NULL,'null');
INSERT INTO "trials" VALUES('516bcea24f',2,'completed','[[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]','same for both',0,NULL,'search',NULL,'null',0,0.0,'{}','null','null',NULL,1,1,NULL,0,0,'null',NULL,0,NULL,NULL,NULL,'2027-01-04 21:31:36.607508',2,'null','classification','null');
INSERT INTO "trials" VALUES('516bcea24f',3,'completed','[[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]','same for both',0,NULL,'search',NULL,'null',0,1.0,'{}','null','null',NULL,1,1,NULL,0,0,'null',NULL,0,NULL,NULL,NULL,'2027-01-04 21:31:36.607508',3,'null','segmentation','null');
INSERT INTO "trials" VALUES('516bcea24f',4,'completed','[[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]','same for both',1,'516bcea24f-2','winner','winner','null',0,0.0,'{"accuracy": 1.0, "miou": 0.25}','{"accuracy": 1.0, "miou": 0.25}','[]',1.0,1,1,NULL,0,0,'null',NULL,0,'d129d65f32b4c4da061fb0ec5d659e67',3600.0,'2027-01-04 21:31:36.790770','2027-01-04 21:31:36.804116',4,'{"per_class": [0.25, 0.25], "jackknife": [0.2, 0.3], "exits": []}','classification','null');
INSERT INTO "trials" VALUES('516bcea24f',5,'completed','[[1, 0, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]]','same for both',1,'516bcea24f-3','winner','winner','null',0,0.0,'{"accuracy": 1.0, "miou": 0.25}','null','[]',1.0,1,1,NULL,0,0,'null',NULL,0,'b80ff831ce7d894e9ff3a7981cbca3e4',3600.0,'2027-01-04 21:31:36.820044','2027-01-04 21:31:36.829932',5,'{"per_class": [0.25, 0.25], "jackknife": [0.2, 0.3], "exits": []}','segmentation','null');
CREATE INDEX ix_jobs_state ON jobs (state);
CREATE INDEX ix_trials_key ON trials (job, "key");
CREATE INDEX ix_trials_rank ON trials (job, state, level, reward);
CREATE UNIQUE INDEX ix_trials_sequence ON trials (job, sequence);
COMMIT;
