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
INSERT INTO "jobs" VALUES(1,'7496087068','finished','completed','{"name": "finished", "preset": null, "trainer": "nasmith", "data": {"path": null, "name": "digits", "size": null, "photo_size": null, "size_factor": 1.0, "task": null, "ignore": null, "val_fraction": 0.1, "test_fraction": 0.1, "split_seed": 0, "exif": "auto"}, "space": {"name": "nsc", "max_layers": 23, "skeleton": "cifar", "width": 4, "repeats": 1, "fill": null}, "agent": {"name": "surrogate", "random_starts": 1}, "budget": {"trials": 1, "time": null}, "limits": {"params": null, "macs": null, "latency_ms": null, "device": "cpu"}, "proxy": {"images": 64, "epochs": 1.0, "val_images": 20, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5.0, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.0, "augment": {"flip": false, "shift": 0.0, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "space": {"width": 4, "repeats": 1}, "cache_gb": 4.0}, "halving": {"levels": 1, "factor": 4}, "final": {"images": 4000, "epochs": 4.0, "val_images": 1000, "batch_size": 64, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5.0, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.1, "augment": {"flip": false, "shift": 0.1, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "enabled": true, "baselines": "none", "time": null, "slice": 60.0}, "max_work": 84375000, "reward": {"metric": "accuracy", "scale": 1.0, "macs_weight": null, "density_weight": 0.0}, "train": null, "queue": [[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]], "warm_start": null, "gpu": false, "seed": 0}','2027-01-10 04:02:34.968012','2027-01-10 04:03:27.514283',1.09653392500001700682e+01,'{"completed": 2}',1,1,0.913,1,'{"metric": "accuracy", "verdict": null, "summary": "Test accuracy is 90.0%.", "models": [{"label": "winner", "trial": "7496087068-2", "params": 5206, "macs": 864416, "latency_ms": 0.12100250000912638, "epochs": 4.0, "score": 0.9, "interval": [0.8797757533692793, 0.9171627277616082], "per_class": [0.92, 0.9, 0.96, 0.85, 0.98, 0.94, 0.94, 0.99, 0.8, 0.72], "lead": null, "lead_interval": null, "over_limits": null, "exits": []}], "task": "classification", "others": []}',NULL,NULL,'{"task": "classification", "format": "generated", "classes": ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"], "splits": {"train": {"images": 4000, "boxes": 0, "per_class": [400, 400, 400, 400, 400, 400, 400, 400, 400, 400]}, "val": {"images": 1000, "boxes": 0, "per_class": [100, 100, 100, 100, 100, 100, 100, 100, 100, 100]}, "test": {"images": 1000, "boxes": 0, "per_class": [100, 100, 100, 100, 100, 100, 100, 100, 100, 100]}}, "repairs": [], "notes": [], "size": [32, 32], "photographs": false, "white": 65535.0, "flip": false, "box_fit": null, "model_labelled_by": null, "others": [], "fingerprint": "0fdbe08bb8030eb80bffe0cbf23d34a5"}','{"device": "cpu", "name": "AMD EPYC", "bf16": false}','null','[]');
INSERT INTO "jobs" VALUES(2,'752734eb49','paused','paused','{"name": "paused", "preset": null, "trainer": "nasmith", "data": {"path": null, "name": "digits", "size": null, "photo_size": null, "size_factor": 1.0, "task": null, "ignore": null, "val_fraction": 0.1, "test_fraction": 0.1, "split_seed": 0, "exif": "auto"}, "space": {"name": "nsc", "max_layers": 23, "skeleton": "cifar", "width": 4, "repeats": 1, "fill": null}, "agent": {"name": "surrogate", "random_starts": 1}, "budget": {"trials": 1, "time": null}, "limits": {"params": null, "macs": null, "latency_ms": null, "device": "cpu"}, "proxy": {"images": 64, "epochs": 1.0, "val_images": 20, "batch_size": 16, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5.0, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.0, "augment": {"flip": false, "shift": 0.0, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "space": {"width": 4, "repeats": 1}, "cache_gb": 4.0}, "halving": {"levels": 1, "factor": 4}, "final": {"images": 4000, "epochs": 2.0, "val_images": 1000, "batch_size": 64, "optimizer": "muon", "lr": 0.02, "muon_factor": 3.0, "weight_decay": 0.02, "schedule": "one_cycle", "step_epochs": 5.0, "step_factor": 0.2, "warm_up_steps": 0, "restarts": 0, "label_smoothing": 0.1, "augment": {"flip": false, "shift": 0.1, "zoom": 0, "cutout": 0.0}, "precision": "auto", "backbone": null, "backbone_factor": 0.02, "enabled": true, "baselines": "none", "time": null, "slice": 2.0}, "max_work": 84375000, "reward": {"metric": "accuracy", "scale": 1.0, "macs_weight": null, "density_weight": 0.0}, "train": null, "queue": [[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]], "warm_start": null, "gpu": false, "seed": 0}','2027-01-10 04:03:27.594170',NULL,3.40150266699993153451e+00,'{"completed": 1, "queued": 1}',1,1,0.15,0,'null','training',NULL,'{"task": "classification", "format": "generated", "classes": ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"], "splits": {"train": {"images": 4000, "boxes": 0, "per_class": [400, 400, 400, 400, 400, 400, 400, 400, 400, 400]}, "val": {"images": 1000, "boxes": 0, "per_class": [100, 100, 100, 100, 100, 100, 100, 100, 100, 100]}, "test": {"images": 1000, "boxes": 0, "per_class": [100, 100, 100, 100, 100, 100, 100, 100, 100, 100]}}, "repairs": [], "notes": [], "size": [32, 32], "photographs": false, "white": 65535.0, "flip": false, "box_fit": null, "model_labelled_by": null, "others": [], "fingerprint": "0fdbe08bb8030eb80bffe0cbf23d34a5"}','{"device": "cpu", "name": "AMD EPYC", "bf16": false}','null','[]');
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
INSERT INTO "trials" VALUES('7496087068',1,'completed','[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]','a13f2cca5e14464d2891ef12',0,NULL,'search',NULL,'null',0,0.15,'{"accuracy": 0.15, "balanced_accuracy": 0.15, "loss": 2.3040060997009277}','null','null',NULL,5206,864416,NULL,0,0,'null',NULL,0,'b6d873d411d496ca259d90d306653c48',3600.0,'2027-01-10 04:02:45.914283','2027-01-10 04:02:46.200329',1,'null',NULL,'[[0.25, 2.437], [0.5, 2.302], [0.75, 2.359], [1.0, 2.457]]');
INSERT INTO "trials" VALUES('7496087068',2,'completed','[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]','a13f2cca5e14464d2891ef12',1,'7496087068-1','winner','winner','null',0,0.913,'{"accuracy": 0.913, "balanced_accuracy": 0.9129999999999999, "loss": 0.3895392119884491}','{"accuracy": 0.9, "balanced_accuracy": 0.9, "loss": 0.4596584737300873}','["fdffffdbdffd5fffdffffffff", "ffffbffeffffff7bf8fffdbfd", "ffffffffdfeffffffffebffff", "dffffeffffd1b1fffffe2bfff", "ffffffffffffffffffff7ffdf", "7dffffffcefff7fffffffffff", "dbfffffffffbffffffd7fdfff", "ffffffffdffffffffffffffff", "fef6f7eff47debf6ffdf9ff2f", "b3feb1f3f7ff6af979fd7c5ee"]',4.0,5206,864416,1.21002500009126379154e-01,1,0,'null',NULL,0,'74862cfe1a49e01430965f88abade213',3600.0,'2027-01-10 04:02:46.460345','2027-01-10 04:03:27.043936',2,'null',NULL,'[[0.1452, 2.333], [0.2903, 2.308], [0.4355, 2.286], [0.5806, 2.225], [0.7258, 2.087], [0.871, 1.968], [1.016, 1.768], [1.161, 1.557], [1.306, 1.441], [1.452, 1.254], [1.597, 1.212], [1.742, 1.203], [1.887, 1.052], [2.032, 1.061], [2.177, 1.053], [2.323, 0.9486], [2.468, 0.9852], [2.613, 0.9352], [2.758, 0.9128], [2.903, 0.8924], [3.048, 0.8403], [3.194, 0.8404], [3.339, 0.8592], [3.484, 0.8853], [3.629, 0.8419], [3.774, 0.8107], [3.919, 0.806], [4.0, 0.8007]]');
INSERT INTO "trials" VALUES('752734eb49',1,'completed','[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]','a13f2cca5e14464d2891ef12',0,NULL,'search',NULL,'null',0,0.15,'{"accuracy": 0.15, "balanced_accuracy": 0.15, "loss": 2.3040060997009277}','null','null',NULL,5206,864416,NULL,0,0,'null',NULL,0,'d2192ccbbefd0dc61d0b82c4a315b6e1',3600.0,'2027-01-10 04:03:27.900834','2027-01-10 04:03:28.276034',1,'null',NULL,'[[0.25, 2.437], [0.5, 2.302], [0.75, 2.359], [1.0, 2.457]]');
INSERT INTO "trials" VALUES('752734eb49',2,'queued','[[1, 4, 0, 0, 0], [2, 1, 3, 1, 0], [3, 1, 3, 2, 0], [4, 5, 0, 1, 3], [5, 7, 0, 0, 0]]','a13f2cca5e14464d2891ef12',1,'752734eb49-1','winner','winner','null',0,NULL,'{}','null','null',2.0,5206,864416,NULL,0,0,'null',NULL,0,NULL,3600.0,'2027-01-10 04:03:30.970687',NULL,NULL,'null',NULL,'null');
CREATE INDEX ix_jobs_state ON jobs (state);
CREATE INDEX ix_trials_key ON trials (job, "key");
CREATE INDEX ix_trials_rank ON trials (job, state, level, reward);
CREATE UNIQUE INDEX ix_trials_sequence ON trials (job, sequence);
COMMIT;
