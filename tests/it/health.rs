//! Each finding of HEALTHCHECK is provoked, and then cleared by the fix that it gives.

use serde_json::Value;

use crate::support::Engine::{Mariadb, Postgres, Sqlite};
use crate::support::*;

const ITEMS: &str = "CREATE TABLE items (id int PRIMARY KEY, note varchar(200))";

/// Problems and warnings.
fn findings(home: &Home) -> Vec<Value> {
    let Value::Array(all) = home.json("HEALTHCHECK")["findings"].take() else {
        panic!("{}", home.run(&["HEALTHCHECK"], "").text)
    };
    all.into_iter().filter(|finding| finding["severity"] != "info").collect()
}

#[track_caller]
fn await_health(home: &Home) {
    eventually("nothing is found", || {
        findings(home).iter().inspect(|finding| eprintln!("{finding}")).count() == 0
    });
}

/// Waits for the finding, gives its fix to `mend`, and waits until all is well again.
#[track_caller]
fn cure(home: &Home, [severity, check, words]: [&str; 3], mend: impl FnOnce(&str)) {
    let mut found = None;
    eventually(&format!("{check} is found"), || {
        let is_it = |finding: &Value| {
            finding["check"] == check
                && finding["severity"] == severity
                && finding["text"].as_str().unwrap().contains(words)
        };
        found = findings(home).into_iter().inspect(|finding| eprintln!("{finding}")).find(is_it);
        found.is_some()
    });
    let (output, fix) = (home.run(&["HEALTHCHECK"], ""), found.unwrap()["fix"].take());
    assert_has(&output.text, &[words, &format!("Fix: {}", fix.as_str().unwrap())]);
    assert!(severity != "problem" || output.status == 1, "{}", output.text);
    mend(fix.as_str().unwrap());
    await_health(home);
}

/// The command or statement that a fix ends with, or has in its middle.
fn statement(fix: &str) -> &str {
    let rest = fix.split_once(": ").unwrap().1;
    rest.split_inclusive(';').next().unwrap()
}

fn tables_that_are_found_by_no_key_or_index_or_have_drifted(engine: Engine) {
    let pipeline = Pipeline::with_schema(engine, engine, ITEMS);
    let (source, target) = (&pipeline.source, &pipeline.target);
    await_health(&pipeline);
    let output = pipeline.run(&["HEALTHCHECK"], "");
    assert_eq!(output.status, 0);
    assert_has(&output.stdout, &["Healthy: 2 groups, no problems, 0 warnings."]);

    target.run("CREATE TABLE marks (id int NOT NULL, note varchar(9))");
    source.run("CREATE TABLE marks (id int NOT NULL, note varchar(9))");
    let table = format!("TABLE {}.marks, KEYCOLS (id);\nTABLE", source.schema());
    cure(&pipeline, ["warning", "no_key", "marks has no primary key"], |fix| {
        assert_has(fix, &["KEYCOLS in the TABLE statement"]);
        pipeline.edit("ext1", "TABLE", &table);
        pipeline.ok("STOP ext1\nSTART ext1");
        cure(&pipeline, ["warning", "no_index", "no index finds the rows of"], |fix| {
            target.run(statement(fix))
        });
    });

    source.run("ALTER TABLE items ADD COLUMN price int");
    cure(
        &pipeline,
        ["problem", "ddl", "items is missing on the target. Schema changes are not replicated"],
        |fix| {
            assert_has(fix, &["Create it on the target"]);
            target.run("ALTER TABLE items ADD COLUMN price int");
        },
    );
}

fn the_log_that_a_stopped_extract_needs(engine: Engine) {
    let pipeline = Pipeline::with_schema(engine, Sqlite, ITEMS);
    pipeline.apply(&["INSERT INTO items VALUES (0, 'a')"]);
    assert_has(&pipeline.ok("HEALTHCHECK"), &[" of log"]);
    if engine.is_like_mysql() {
        return ["STOP ext1", "SEND ext1, SUSPEND"].into_iter().for_each(|command| {
            pipeline.source.run("SET GLOBAL binlog_expire_logs_seconds = 4");
            pipeline.ok(command);
            cure(&pipeline, ["problem", "source_log", "and kept for 4.0 s; the extract is"], |fix| {
                pipeline.source.run(statement(fix));
                assert_eq!(pipeline.source.value("SELECT @@binlog_expire_logs_seconds"), "8");
                pipeline.ok(fix.split_once(';').unwrap().0);
            });
        });
    }
    pipeline.ok("STOP ext1");
    pipeline.write("dirprm/mgr.prm", "MAXSOURCELOG 4 MB");
    pipeline.source.run(&format!(
        "WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < 20000) INSERT INTO items SELECT n, '{}' FROM s",
        "x".repeat(200)
    ));
    cure(&pipeline, ["problem", "source_log", "of log on its source, which grows by"], |fix| {
        pipeline.ok(fix);
        eventually("the log is let go", || {
            (engine == Postgres).then(|| pipeline.source.run("CHECKPOINT"));
            findings(&pipeline).is_empty()
        });
    });
}

on_each_engine!(
    tables_that_are_found_by_no_key_or_index_or_have_drifted,
    the_log_that_a_stopped_extract_needs
);

#[test]
fn groups_that_are_down_queued_errors_lag_and_a_full_disk() {
    let plan =
        Plan { manager: "LAGCRITICALSECONDS 5", replicat: "REPERROR (DEFAULT, QUEUE)", ..Plan::default() };
    let pipeline = Pipeline::planned(Sqlite, Sqlite, [ITEMS; 2], &plan);
    let run = |fix: &str| drop(pipeline.ok(fix));
    pipeline.ok("STOP rep1");
    cure(&pipeline, ["problem", "stopped", "it is stopped"], run);
    pipeline.kill("rep1");
    cure(&pipeline, ["problem", "stopped", "it is abended: the process was killed"], |fix| {
        run(statement(fix))
    });
    pipeline.ok("STOP MANAGER!");
    cure(&pipeline, ["problem", "stopped", "the manager is not running"], run);

    pipeline.target.run("INSERT INTO items VALUES (1, 'in the way')");
    pipeline.apply(&["INSERT INTO items VALUES (1, 'a')"]);
    cure(&pipeline, ["problem", "queued_errors", "holds 1 transaction"], |fix| {
        pipeline.target.run("DELETE FROM items");
        run(statement(fix));
    });

    pipeline.ok("SEND ext1, SUSPEND");
    cure(&pipeline, ["problem", "lag", "past LAGCRITICAL"], |fix| {
        assert_has(fix, &["MONITOR"]);
        run(pipeline.json("MONITOR INTERVAL 1")["samples"][0]["paths"][0]["advice"][0]["remedy"]
            .as_str()
            .unwrap());
    });

    pipeline.write("dirprm/mgr.prm", "MINFREESPACE 1000000 GB");
    cure(&pipeline, ["problem", "disk_space", "MINFREESPACE is"], |fix| {
        assert_has(fix, &["PURGEOLDEXTRACTS", "lower MINFREESPACE"]);
        pipeline.write("dirprm/mgr.prm", "MINFREESPACE 1 MB");
    });
    pipeline.edit("rep1", "REPERROR", "REPEROR");
    cure(&pipeline, ["problem", "parameters", "REPEROR"], |_| pipeline.edit("rep1", "REPEROR", "REPERROR"));
}

#[test]
fn tables_that_are_not_captured_and_a_capture_that_nobody_reads() {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, ITEMS);
    let source = &pipeline.source;
    source.run("CREATE VIRTUAL TABLE words USING fts5 (word)");
    cure(&pipeline, ["warning", "unsupported", "main.words cannot be captured"], |fix| {
        assert_has(fix, &["TABLEEXCLUDE main.words"]);
        pipeline.edit("ext1", "TABLE main", "TABLEEXCLUDE main.words*\nTABLE main");
    });

    pipeline.ok("STOP ext1");
    [source, &pipeline.target].iter().for_each(|db| db.run("CREATE TABLE late (id int PRIMARY KEY)"));
    cure(&pipeline, ["problem", "not_captured", "main.late are not logged"], |fix| {
        pipeline.ok(&format!("DBLOGIN SOURCEDB {}\n{}", source.url(), statement(fix)));
        assert!(findings(&pipeline).iter().all(|finding| finding["check"] == "stopped"));
        pipeline.ok("START ext1");
    });

    Home::new().ok(&format!("DBLOGIN SOURCEDB {}\nADD EXTRACT lost, TRANLOG, BEGIN NOW", source.url()));
    cure(&pipeline, ["warning", "orphaned_slot", "no extract of this home reads it"], |fix| {
        source.run(statement(fix))
    });
}

with_server! {
    fn slots_long_transactions_and_unlogged_tables() {
        let plan = Plan { extract: "WARNLONGTRANS 1 SECONDS, CHECKINTERVAL 1 SECONDS", ..Plan::default() };
        let pipeline = Pipeline::planned(Postgres, Postgres, [ITEMS; 2], &plan);
        let source = &pipeline.source;
        source.run("SELECT pg_create_logical_replication_slot('forgotten', 'pgoutput')");
        cure(&pipeline, ["warning", "orphaned_slot", "forgotten makes the source keep"], |fix| source.run(statement(fix)));

        let mut session = source.session();
        session.run("BEGIN; INSERT INTO items VALUES (1, 'a')");
        cure(&pipeline, ["warning", "long_transaction", "has been open on the source"], |fix| {
            assert_has(fix, &[&format!("process {}", session.try_rows("SELECT pg_backend_pid()").unwrap()[0])]);
            session.run("COMMIT");
        });

        source.run("CREATE UNLOGGED TABLE scratch (id int PRIMARY KEY)");
        cure(&pipeline, ["warning", "unsupported", "it is unlogged"], |_| pipeline.edit("ext1", "TABLE public", "TABLEEXCLUDE public.scratch\nTABLE public"));
    }

    fn privileges_a_lost_server_and_ddl_that_the_rules_left_out() {
        let copy = Copy::managed(ITEMS);
        copy.replicate(&[]);
        await_health(&copy);
        let user = copy.target.value("SELECT tableowner FROM pg_tables WHERE tablename = 'items'");
        copy.target.run(&format!("REVOKE INSERT ON items FROM {user}"));
        cure(&copy, ["problem", "target_settings", "cannot be written"], |fix| copy.target.run(statement(fix)));

        copy.target.run("ALTER TABLE items ADD COLUMN own int");
        cure(&copy, ["warning", "drift", "own of public.items is only on the target"], |_| copy.target.run("ALTER TABLE items DROP COLUMN own"));

        copy.ok("STOP emain");
        copy.source.run("ALTER TABLE items RENAME note TO memo");
        for words in ["memo of public.items is missing", "note of public.items is only"] {
            let found = findings(&copy).into_iter().find(|finding| finding["text"].as_str().unwrap().contains(words));
            assert_has(found.unwrap()["fix"].as_str().unwrap(), &["first run WAIT REPLICAT RMAIN and check again"]);
        }
        copy.source.run("ALTER TABLE items RENAME memo TO note");
        copy.ok("START emain\nWAIT REPLICAT rmain");
        await_health(&copy);

        copy.edit("emain", "DDL INCLUDE MAPPED", "DDL INCLUDE MAPPED EXCLUDE OBJTYPE INDEX");
        copy.apply(&["CREATE INDEX by_note ON items (note)"]);
        cure(&copy, ["warning", "ddl", "is not replicated: the rules leave it out"], |_| copy.target.run("CREATE INDEX by_note ON items (note)"));

        copy.source.server().down("fast");
        cure(&copy, ["problem", "waiting", "it is waiting"], |_| {
            cure(&copy, ["problem", "connection", "its source cannot be checked"], |_| copy.source.server().up());
        });
    }

    fn a_server_setting_that_has_changed_under_a_running_extract() {
        let pipeline = Pipeline::with_schema(Mariadb, Sqlite, ITEMS);
        pipeline.source.run("SET GLOBAL binlog_row_metadata = MINIMAL");
        cure(&pipeline, ["problem", "source_settings", "does not name its columns"], |fix| pipeline.source.run(statement(fix)));
    }
}
