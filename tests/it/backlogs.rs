//! The paths that only a backlog takes: capture through SQL, and batches that are sent ahead and sorted.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crate::crashes::{BANK, Finish, MANAGER, TABLES, watch_sums};
use crate::support::Engine::Postgres;
use crate::support::*;

const CATCHING_UP: &str = "Catching up through SQL";
const GIVEN_UP: &str = "The backlog is read from the stream";
const NOTES: &str = "CREATE TABLE notes (id integer PRIMARY KEY, body text)";
/// Each leaves up to 16 MB of log behind it at no cost.
const SKIP_LOG: [&str; 4] = [
    "SELECT pg_current_xact_id()",
    "SELECT pg_switch_wal()",
    "SELECT pg_current_xact_id()",
    "SELECT pg_switch_wal()",
];

/// Six messages for each.
fn write_bank(source: &Db, transactions: u32) {
    source.run(&format!(
        "DO $$ DECLARE d int; BEGIN FOR n IN 1..{transactions} LOOP d := random() * 1000;
             UPDATE pgbench_accounts SET abalance = abalance + d WHERE aid = 1 + n * 7919 % 100000;
             UPDATE pgbench_tellers SET tbalance = tbalance + d WHERE tid = 1 + n % 10;
             UPDATE pgbench_branches SET bbalance = bbalance + d;
             INSERT INTO pgbench_history (aid, delta) VALUES (n, d); COMMIT;
         END LOOP; END $$"
    ));
}

fn notes(ids: std::ops::Range<i32>, bytes: u32) -> String {
    format!(
        "INSERT INTO notes SELECT i, repeat('x', {bytes}) FROM generate_series({}, {} - 1) i",
        ids.start, ids.end
    )
}

/// The slot then has next to no log behind it, which catching up would read again.
fn settle_slot(pipeline: &Pipeline) {
    let start = pipeline.source.value("SELECT pg_current_wal_lsn()");
    eventually("the slot moves on", || {
        pipeline.source.run("CHECKPOINT");
        pipeline.source.value(&format!("SELECT bool_and(restart_lsn >= '{start}') FROM pg_replication_slots"))
            == "t"
    });
}

fn await_one_slot(source: &Db) {
    eventually("the slot's copy is gone", || {
        source.value("SELECT count(*) FROM pg_replication_slots") == "1"
    });
}

/// Returns what the log has gained.
fn drain(pipeline: &Pipeline, statements: &[&str]) -> String {
    settle_slot(pipeline);
    pipeline.ok("STOP ext1");
    let logged = pipeline.log().len();
    pipeline.source.run_each(statements);
    pipeline.source.run_each(&SKIP_LOG);
    pipeline.ok("START ext1");
    pipeline.assert_equal(&["notes"]);
    await_one_slot(&pipeline.source);
    pipeline.log().split_off(logged)
}

with_server! {
    fn a_backlog_is_read_through_sql_and_the_stream_goes_on_where_that_ends() {
        let source = Db::on(&Server::start("logical_decoding_work_mem = 64kB"), "shop");
        source.run_each(&[BANK, NOTES]);
        let copy = Copy::between(source.clone(), Db::new(Postgres));
        copy.replicate(&[]);
        copy.ok("STOP emain");
        let (mut across, mut undone) = (source.session(), source.session());
        write_bank(&source, 500);
        undone.run(&format!("BEGIN; {}", notes(-3000..0, 10)));
        source.run("ALTER TABLE pgbench_tellers ADD COLUMN grade integer DEFAULT 3");
        write_bank(&source, 500);
        undone.run("ROLLBACK");
        source.run(&format!("BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO s; COMMIT", notes(0..3000, 10), notes(3000..4000, 10)));
        across.run(&format!("BEGIN; {}", notes(10_000..13_000, 10)));
        source.run_each(&SKIP_LOG);
        write_bank(&source, 500);
        copy.ok("START emain");
        copy.sync();
        assert_eq!(copy.target.value("SELECT count(*) FROM notes"), "3000");
        across.run("UPDATE notes SET body = 'late' WHERE id = 10000; COMMIT");
        copy.assert_same();
        assert_has(&copy.log(), &[CATCHING_UP]);
        assert!(!copy.log().contains(GIVEN_UP), "{}", copy.log());
        await_one_slot(&source);
        let released = format!("SELECT confirmed_flush_lsn >= '{}' FROM pg_replication_slots", source.value("SELECT pg_current_wal_lsn()"));
        eventually("the source is released", || source.value(&released) == "t");
    }

    fn two_sessions_share_a_backlog_and_each_transaction_comes_once_in_its_place() {
        let schema = format!("{NOTES}; CREATE TABLE steps (id integer PRIMARY KEY, step integer); INSERT INTO steps VALUES (1, 0)");
        let pipeline = Pipeline::with_schema(Postgres, Postgres, &schema);
        let source = &pipeline.source;
        // The replicat checks that each step follows the one before. Every so many steps, the rest of a log file is left empty.
        let steps = |count: u32, gap: u32| {
            source.run(&format!(
                "DO $$ DECLARE n int; BEGIN FOR i IN 1..{count} LOOP UPDATE steps SET step = step + 1 RETURNING step INTO n;
                     INSERT INTO notes VALUES (n, repeat('x', 1000));
                     IF i % {gap} = 0 THEN PERFORM pg_switch_wal(); END IF; COMMIT; END LOOP; END $$"
            ))
        };
        let sessions = || {
            let log = source.server().log();
            BTreeSet::from_iter(log.split("decoding for slot \"redotrail_catchup_").skip(1).map(|rest| rest.split('"').next())).len()
        };
        source.run("ALTER SYSTEM SET logical_decoding_work_mem = '64kB'");
        // A border among dense commits; so much log that the first session has a second turn; a streamed transaction across
        // the border; no slot to spare.
        let rounds = [(16_000, 99_999, 1, 10), (3000, 125, 1, 10), (3000, 1000, 2000, 10), (3000, 1000, 1, 3)];
        for (round, (count, gap, open_rows, slots)) in (0..).zip(rounds) {
            source.run(&format!("ALTER SYSTEM SET max_replication_slots = {slots}"));
            source.server().restart("fast");
            settle_slot(&pipeline);
            pipeline.ok("STOP ext1");
            let (mut across, logged, before) = (source.session(), pipeline.log().len(), sessions());
            steps(600, gap);
            across.run(&format!("BEGIN; {}", notes(-10_000 * (round + 1)..-10_000 * (round + 1) + open_rows, 10)));
            steps(count, gap);
            across.run("COMMIT");
            pipeline.ok("START ext1");
            pipeline.assert_equal(&["notes", "steps"]);
            await_one_slot(source);
            let log = pipeline.log().split_off(logged);
            assert!(log.contains(CATCHING_UP) && !log.contains(GIVEN_UP), "{log}");
            assert_eq!(log.contains("One session decodes the backlog, since too few slots are free"), slots == 3, "{log}");
            assert_eq!(sessions() - before, if slots == 3 { 1 } else { 2 });
        }
    }

    fn kills_in_a_backlog_lose_and_repeat_nothing() {
        const ROUNDS: usize = 8;
        let (source, target) = (Db::new(Postgres), Db::new(Postgres));
        [&source, &target].iter().for_each(|db| db.run_each(&[BANK, NOTES]));
        source.run("DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET logical_decoding_work_mem = 64', current_database()); END $$");
        let pipeline = Pipeline::start(source, target, &Plan { manager: MANAGER, replicat: "GROUPTRANSOPS 500", ..Plan::default() });
        let (is_done, states, mut random) = (AtomicBool::new(false), AtomicU64::new(0), fastrand::Rng::with_seed(9));
        std::thread::scope(|scope| {
            let _finish = Finish(&is_done);
            scope.spawn(|| watch_sums(&pipeline.target, &is_done, &states));
            for round in 0..ROUNDS {
                settle_slot(&pipeline);
                if round == ROUNDS / 2 {
                    // From here on, batches grow.
                    pipeline.edit("rep1", "GROUPTRANSOPS 500", "");
                }
                pipeline.ok("STOP ext1");
                // Each kind of kill meets two sessions in one round, and in another a streamed transaction that spans the backlog.
                let (mut large, first) = (pipeline.source.session(), round as i32 * 10_000);
                let rows = if (round + round / 4) % 2 == 0 { 1 } else { 5000 };
                large.run(&format!("BEGIN; {}", notes(first..first + rows, 10)));
                write_bank(&pipeline.source, 4000);
                pipeline.source.run_each(&SKIP_LOG);
                pipeline.source.run_each(&SKIP_LOG);
                write_bank(&pipeline.source, 4000);
                large.run(&format!("{}; COMMIT", notes(first + 5000..first + 5000 + rows, 10)));
                pipeline.source.run_each(&SKIP_LOG);
                pipeline.ok("START ext1");
                std::thread::sleep(Duration::from_millis(random.u64(..400)));
                match round % 4 {
                    0 => drop(pipeline.kill("ext1")),
                    1 => pipeline.source.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE temporary"),
                    2 => pipeline.source.server().restart("immediate"),
                    _ => pipeline.target.server().restart("immediate"),
                }
                std::thread::sleep(Duration::from_millis(random.u64(..400)));
                pipeline.kill("rep1");
                let count = "SELECT count(*) FROM pgbench_history";
                eventually("the backlog arrives", || pipeline.target.value(count) == pipeline.source.value(count));
            }
        });
        pipeline.assert_equal(&[&TABLES[..], &["notes"]].concat());
        assert!(pipeline.log().matches(CATCHING_UP).count() >= ROUNDS, "{}", pipeline.log());
        assert!(!pipeline.log().contains("RDT-00300"), "a group failed by itself");
        await_one_slot(&pipeline.source);
    }

    fn the_stream_takes_a_backlog_where_sql_does_not_pay_or_work_or_is_not_wanted() {
        let pipeline = Pipeline::with_schema(Postgres, Postgres, NOTES);
        let source = &pipeline.source;
        assert_has(&drain(&pipeline, &[&notes(0..2500, 5000)]), &[CATCHING_UP, "its rows are large"]);

        source.run_each(&["ALTER ROLE postgres SET logical_decoding_work_mem = '64kB'", "ALTER ROLE postgres SET temp_file_limit = 0"]);
        assert_has(&drain(&pipeline, &[&notes(3000..6000, 100)]), &[GIVEN_UP, "temp_file_limit"]);
        source.run("ALTER ROLE postgres RESET ALL");

        source.run("ALTER SYSTEM SET max_replication_slots = 2");
        source.server().restart("fast");
        assert!(!drain(&pipeline, &[&notes(6000..6001, 1)]).contains("RDT-00121"), "it has taken the slot of a load");
        source.run("ALTER SYSTEM RESET max_replication_slots");
        source.server().restart("fast");

        source.run_each(&["ALTER SYSTEM SET max_slot_wal_keep_size = '32MB'", "SELECT pg_reload_conf()"]);
        assert!(!drain(&pipeline, &[&notes(6500..6501, 1)]).contains("RDT-00121"), "it has held log that the slot cannot spare");
        source.run_each(&["ALTER SYSTEM RESET max_slot_wal_keep_size", "SELECT pg_reload_conf()"]);

        assert_has(&drain(&pipeline, &[&notes(7000..7001, 1)]), &[CATCHING_UP]);
        pipeline.edit("ext1", "EXTTRAIL", "TRANLOGOPTIONS NOCATCHUP\nEXTTRAIL");
        assert!(!drain(&pipeline, &[&notes(8000..8001, 1)]).contains("RDT-00121"));
    }

    fn a_running_extract_catches_up_by_itself_and_holds_no_snapshot_while_it_is_paused() {
        let pipeline = Pipeline::with_schema(Postgres, Postgres, NOTES);
        let source = &pipeline.source;
        settle_slot(&pipeline);
        pipeline.ok("SEND ext1, SUSPEND");
        source.run("DO $$ BEGIN FOR n IN 1..40000 LOOP INSERT INTO notes VALUES (n, repeat('x', 3000)); COMMIT; END LOOP; END $$");
        (0..4).for_each(|_| source.run_each(&SKIP_LOG));
        let end = source.value("SELECT pg_current_wal_lsn()");
        eventually("the extract has seen the log's end", || {
            let seen = pipeline.group("ext1")["source"]["current_log_position"].as_str().unwrap().to_owned();
            source.value(&format!("SELECT '{seen}'::pg_lsn >= '{end}'")) == "t"
        });
        eventually("the log that it holds is told", || pipeline.group("ext1")["source_log_bytes"].as_u64() > Some(64 << 20));
        pipeline.ok("SEND ext1, RESUME");
        eventually("it catches up", || pipeline.log().contains(CATCHING_UP));
        pipeline.ok("SEND ext1, SUSPEND");
        eventually("it gives up", || pipeline.log().contains("since capture is paused"));
        await_one_slot(source);
        pipeline.ok("SEND ext1, RESUME");
        pipeline.sync();
        assert_eq!(pipeline.target.value("SELECT count(*), sum(length(body)) FROM notes"), "40000|120000000");
    }

    fn sets_find_their_rows_by_an_index_that_names_a_column_twice() {
        let pipeline = Pipeline::with_schema(Postgres, Postgres, "CREATE TABLE notes (id integer NOT NULL, body text); CREATE UNIQUE INDEX ON notes (id, id)");
        pipeline.apply(&[&notes(0..20, 1)]);
        pipeline.apply(&["UPDATE notes SET body = 'new'"]);
        pipeline.assert_equal(&["notes"]);
        assert_eq!(pipeline.target.value("SELECT count(DISTINCT cmin::text) FROM notes"), "1", "they went one by one");
    }

    fn a_slot_that_was_moved_is_not_caught_up_with() {
        let pipeline = Pipeline::with_schema(Postgres, Postgres, NOTES);
        pipeline.ok("STOP ext1");
        pipeline.source.run(&notes(0..1, 1));
        eventually("the slot is free", || pipeline.source.value("SELECT active FROM pg_replication_slots") == "f");
        pipeline.source.run("SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots");
        pipeline.source.run_each(&SKIP_LOG);
        assert_has(&pipeline.fails("START ext1"), &["past our position"]);
    }

    fn a_batch_that_fails_while_the_next_is_read_stops_the_group_at_its_transaction() {
        let schema = format!("{NOTES}; CREATE TABLE later (n integer); INSERT INTO notes VALUES (0, 'old')");
        let pipeline = Pipeline::ruled(Postgres, [&schema; 2], ["", "GROUPTRANSOPS 10"]);
        let single = |id: i32| notes(id..id + 1, 1);
        let (change, later) = ("UPDATE notes SET body = body || '+' WHERE id = 0", "INSERT INTO later VALUES (1)");
        let small = (1..35).map(single).chain([change.into()]).chain((35..41).map(single)).chain([later.into()]);
        let large = format!("{change}; {}; {later}", notes(100..10_200, 1));
        for (statements, kept) in [(Vec::from_iter(small), "35|0"), (vec![single(99), large], "42|1")] {
            pipeline.gather(&statements.iter().map(String::as_str).collect::<Vec<_>>());
            pipeline.target.run("UPDATE notes SET body = '-' || body WHERE id = 0");
            pipeline.run(&["START rep1"], "");
            assert_has(&pipeline.abend_of("rep1"), &["public.notes", "-old"]);
            assert_eq!(pipeline.target.value("SELECT count(*), (SELECT count(*) FROM later) FROM notes"), kept);
            pipeline.target.run("UPDATE notes SET body = substr(body, 2) WHERE id = 0");
            pipeline.ok("START rep1");
            pipeline.assert_equal(&["notes", "later"]);
        }
        let inserts = &pipeline.json("STATS rep1, TABLE later")["groups"][0]["tables"][0]["total"]["inserts"];
        assert_eq!(inserts, 1);
    }

    fn a_large_value_that_an_update_leaves_alone_is_not_stored_again() {
        let schema = "CREATE TABLE notes (id integer PRIMARY KEY, seen integer, body text); ALTER TABLE notes ALTER body SET STORAGE EXTERNAL;
                      INSERT INTO notes SELECT i, 0, repeat('x', 9000) FROM generate_series(1, 8) i";
        let pipeline = Pipeline::with_schema(Postgres, Postgres, schema);
        let toast = pipeline.target.value("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 'notes'");
        let newest = pipeline.target.value(&format!("SELECT max(chunk_id) FROM {toast}"));
        pipeline.apply_as_batch(&["UPDATE notes SET seen = 1 WHERE id % 2 = 0", "UPDATE notes SET body = body || 'y' WHERE id % 2 = 1"]);
        pipeline.assert_equal(&["notes"]);
        assert_eq!(pipeline.target.value(&format!("SELECT count(DISTINCT chunk_id) FROM {toast} WHERE chunk_id > {newest}")), "4");
    }
}

fn a_unique_value_that_a_row_has_only_for_a_while_is_checked(engine: Engine) {
    let schema = "CREATE TABLE users (id integer PRIMARY KEY, name varchar(9) UNIQUE); INSERT INTO users VALUES (1, 'a')";
    let pipeline = Pipeline::with_schema(engine, engine, schema);
    for (passing, last) in [("b", "UPDATE users SET name = 'c'"), ("d", "DELETE FROM users")] {
        pipeline.gather(&[&format!("UPDATE users SET name = '{passing}'")]);
        pipeline.source.run(last);
        pipeline.await_capture();
        pipeline.target.run(&format!("INSERT INTO users VALUES (2, '{passing}')"));
        pipeline.run(&["START rep1"], "");
        assert_has(&pipeline.abend_of("rep1"), &[".users"]);
        pipeline.target.run("DELETE FROM users WHERE id = 2");
        pipeline.ok("START rep1");
        pipeline.assert_equal(&["users"]);
    }
}

fn a_unique_value_that_is_taken_before_it_is_freed_is_a_conflict(engine: Engine) {
    let schemas = ["", "UNIQUE"].map(|unique| {
        format!("CREATE TABLE users (id integer PRIMARY KEY, name varchar(9) {unique}); INSERT INTO users VALUES (1, 'a'), (2, 'b')")
    });
    for changes in [
        ["UPDATE users SET name = 'a' WHERE id = 2", "DELETE FROM users WHERE id = 1"],
        ["INSERT INTO users VALUES (3, 'a')", "UPDATE users SET name = 'c' WHERE id = 1"],
    ] {
        let pipeline = Pipeline::ruled(engine, [&schemas[0], &schemas[1]], ["", ""]);
        pipeline.gather(&changes[..1]);
        pipeline.source.run(changes[1]);
        pipeline.await_capture();
        pipeline.run(&["START rep1"], "");
        assert_has(&pipeline.abend_of("rep1"), &[".users"]);
        assert_eq!(pipeline.target.rows("SELECT name FROM users ORDER BY id"), ["a", "b"]);
    }
}

fn the_target_s_own_numbers_are_drawn_in_the_source_s_order(engine: Engine) {
    let number = match engine {
        Engine::Postgres => "serial PRIMARY KEY",
        Engine::Sqlite => "integer PRIMARY KEY",
        _ => "integer AUTO_INCREMENT PRIMARY KEY",
    };
    let schemas = [
        "CREATE TABLE t (id integer PRIMARY KEY)",
        &format!("CREATE TABLE t (n {number}, id integer NOT NULL UNIQUE)"),
    ];
    let pipeline = Pipeline::ruled(engine, schemas, ["", "MAP t, TARGET t, KEYCOLS (id);"]);
    pipeline.apply_as_batch(&[
        "INSERT INTO t VALUES (3)",
        "INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES (2)",
    ]);
    assert_eq!(pipeline.target.rows("SELECT id FROM t ORDER BY n"), ["3", "1", "2"]);
}

on_each_engine!(
    a_unique_value_that_is_taken_before_it_is_freed_is_a_conflict,
    a_unique_value_that_a_row_has_only_for_a_while_is_checked,
    the_target_s_own_numbers_are_drawn_in_the_source_s_order
);
