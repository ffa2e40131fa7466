//! Capture by triggers, against SQLite's ways of changing rows unseen.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::support::Engine::Sqlite;
use crate::support::*;

fn pipeline(schema: &str) -> Pipeline {
    Pipeline::with_schema(Sqlite, Sqlite, schema)
}

#[test]
fn rows_displaced_by_replace_are_deleted_on_the_target() {
    let pipeline = pipeline("CREATE TABLE t (id INTEGER PRIMARY KEY, mail TEXT UNIQUE)");
    pipeline.apply(&[
        "INSERT INTO t VALUES (1, 'a')",
        "REPLACE INTO t VALUES (2, 'a')",
        "INSERT OR IGNORE INTO t VALUES (3, 'a')",
    ]);
    assert_eq!(pipeline.target.table("t"), ["2|a"]);
}

#[test]
fn every_conflict_clause_on_every_kind_of_unique_index_is_followed() {
    let tables = ["plain", "clustered", "computed", "automatic"];
    let pipeline = pipeline(
        "CREATE TABLE plain (a INTEGER PRIMARY KEY, b UNIQUE, c TEXT COLLATE NOCASE UNIQUE);
         CREATE TABLE clustered (a, b, c COLLATE NOCASE, PRIMARY KEY (c, a), UNIQUE (b)) WITHOUT ROWID;
         CREATE TABLE computed (a, b, c, g AS (a % 4) UNIQUE);
         CREATE UNIQUE INDEX by_name ON computed (lower(c) DESC, b / 2) WHERE b > 1;
         CREATE TABLE automatic (a UNIQUE ON CONFLICT REPLACE, b NOT NULL ON CONFLICT REPLACE DEFAULT 3 UNIQUE ON CONFLICT REPLACE, c);",
    );
    let (mut random, mut session, mut succeeded) =
        (fastrand::Rng::with_seed(4), pipeline.source.session(), 0);
    for round in 0..20 {
        session.run(&format!("PRAGMA recursive_triggers = {}", round % 2));
        for _ in 0..200 {
            let (table, or) = (
                tables[random.usize(..4)],
                ["OR REPLACE", "OR REPLACE", "OR IGNORE", "OR FAIL", ""][random.usize(..5)],
            );
            let (a, b, c) = (
                random.u32(..8),
                format!("nullif({}, 0)", random.u32(..8)),
                ["'x'", "'X'", "'y'", "'z'"][random.usize(..4)],
            );
            let sql = match random.u32(..8) {
                0 | 1 => format!("INSERT {or} INTO {table} (a, b, c) VALUES ({a}, {b}, {c})"),
                2 => {
                    format!("INSERT {or} INTO {table} (a, b, c) VALUES ({a}, {b}, {c}), ({a} + 1, {b}, 'w')")
                }
                3 => format!(
                    "INSERT INTO {table} (a, b, c) VALUES ({a}, {b}, {c}) ON CONFLICT DO UPDATE SET c = excluded.c"
                ),
                4 => format!("UPDATE {or} {table} SET b = {b} WHERE a >= {a}"),
                5 => format!("UPDATE {or} {table} SET a = {a}, c = {c} WHERE b = {b}"),
                6 => format!("UPDATE {or} {table} SET a = a + 1 WHERE a < 7"),
                _ => format!("DELETE FROM {table} WHERE a = {a}"),
            };
            match session.try_run(&sql) {
                Ok(()) => succeeded += 1,
                Err(error) => assert_has(&error, &["constraint failed"]),
            }
        }
        pipeline.assert_equal(&tables);
    }
    assert!(succeeded > 2000);
}

#[test]
fn replace_is_followed_when_an_application_trigger_changes_the_same_table_first() {
    let pipeline = pipeline(
        "CREATE TABLE k (id INTEGER PRIMARY KEY, pos UNIQUE, seen DEFAULT 0); INSERT INTO k (id, pos) VALUES (1, 1), (2, 2);
         CREATE TRIGGER make_room BEFORE INSERT ON k BEGIN UPDATE k SET pos = pos + 10 WHERE pos = NEW.pos; UPDATE k SET seen = seen + 1; END",
    );
    pipeline.apply(&["REPLACE INTO k (id, pos) VALUES (1, 2)"]);
    assert_eq!(pipeline.target.table("k"), ["1|2|0", "2|12|1"]);
}

#[test]
fn replace_is_followed_when_application_triggers_upsert_much_elsewhere() {
    let pipeline = pipeline(
        "CREATE TABLE post (id INTEGER PRIMARY KEY, v); INSERT INTO post VALUES (2, 'a'); CREATE TABLE hits (id INTEGER PRIMARY KEY, n);
         WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50) INSERT INTO hits SELECT i, 0 FROM n;
         CREATE TRIGGER count BEFORE INSERT ON post BEGIN INSERT INTO hits SELECT id, 0 FROM hits WHERE true ON CONFLICT DO UPDATE SET n = n + 1; END",
    );
    pipeline.apply(&["REPLACE INTO post VALUES (2, 'b')"]);
    pipeline.assert_equal(&["post", "hits"]);
}

#[test]
fn triggers_never_scan_the_application_s_table() {
    let pipeline = pipeline(
        "CREATE TABLE a (id INTEGER PRIMARY KEY, u UNIQUE, c COLLATE NOCASE UNIQUE);
         CREATE TABLE b (id, u, c, PRIMARY KEY (c COLLATE NOCASE, id), UNIQUE (u)) WITHOUT ROWID;
         CREATE TABLE c (id UNIQUE, u, c); CREATE UNIQUE INDEX i ON c (lower(c), u) WHERE u > 0;",
    );
    let application = rusqlite::Connection::open(pipeline.source.file()).unwrap();
    for table in ["a", "b", "c"] {
        pipeline.source.run(&format!("WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500) INSERT INTO {table} SELECT i, i, 'c' || i FROM n"));
        let key = if table == "b" { "u" } else { "id" };
        for sql in [
            format!("REPLACE INTO {table} VALUES (1, 2, 'C3')"),
            format!("UPDATE {table} SET c = 'x' WHERE {key} = 9"),
        ] {
            let mut statement = application.prepare(&sql).unwrap();
            assert_eq!(statement.execute([]), Ok(1));
            assert!(statement.get_status(rusqlite::StatementStatus::VmStep) < 1500, "{sql}");
        }
    }
}

#[test]
fn changes_reach_the_right_row_after_vacuum_renumbers_rowids() {
    let pipeline = pipeline("CREATE TABLE t (v TEXT)");
    pipeline.apply(&[
        "INSERT INTO t VALUES ('a'), ('b'), ('c')",
        "DELETE FROM t WHERE v = 'a'",
        "VACUUM",
        "UPDATE t SET v = 'B' WHERE rowid = 1",
    ]);
    assert_eq!(pipeline.target.table("t"), ["B", "c"]);
}

#[test]
fn any_value_in_any_column_arrives_with_its_type() {
    let pipeline = pipeline("CREATE TABLE t (k TEXT PRIMARY KEY, n INTEGER, v)");
    pipeline.apply(&[
        "INSERT INTO t VALUES (NULL, 'oops', 1), (NULL, 'oops', 1.0), (NULL, x'00', 0.1 + 0.2), ('', -9223372036854775808, x''),
             ('a', 1e999, CAST(x'61ff0062' AS TEXT)), ('b', 0.5, '1'), ('c', '', -0.0), ('d', 9.3e18, 5e-324)",
    ]);
    pipeline.apply(&["DELETE FROM t WHERE typeof(v) = 'real' AND n = 'oops'", "UPDATE t SET n = v, v = n"]);
    pipeline.assert_equal(&["(SELECT *, typeof(k), typeof(n), typeof(v) FROM t)"]);
    assert_eq!(pipeline.target.table("t").len(), 7);
}

#[test]
fn an_application_trigger_that_changes_its_own_row_keeps_its_order() {
    let pipeline = pipeline("CREATE TABLE t (id INTEGER PRIMARY KEY, v, version DEFAULT 0)");
    pipeline.apply(&["CREATE TRIGGER stamp AFTER UPDATE OF v ON t BEGIN UPDATE t SET version = version + 1 WHERE id = NEW.id; END"]);
    pipeline.apply(&["INSERT INTO t (v) VALUES ('a')", "UPDATE t SET v = 'b'", "UPDATE t SET v = 'c'"]);
    assert_eq!(pipeline.target.table("t"), ["1|c|2"]);
}

#[test]
fn a_writer_with_no_busy_timeout_never_fails_and_the_wal_stays_small() {
    let pipeline = pipeline("CREATE TABLE t (id INTEGER PRIMARY KEY, b)");
    pipeline.ok("SEND ext1, SUSPEND");
    pipeline.source.run("INSERT INTO t (b) VALUES (1)");
    let mut application = pipeline.source.session();
    application.run("PRAGMA busy_timeout = 0; BEGIN; INSERT INTO t (b) VALUES (2)");
    pipeline.ok("SEND ext1, RESUME");
    eventually("capture reads beside the open transaction", || pipeline.target.table("t").len() == 1);
    application.run("COMMIT");
    for _ in 0..3000 {
        application.run("BEGIN; SELECT count(*) FROM t; REPLACE INTO t VALUES (3, zeroblob(20000)); COMMIT");
    }
    pipeline.assert_equal(&["t"]);
    eventually("no reader pins the WAL", || {
        pipeline.source.value("PRAGMA wal_checkpoint(TRUNCATE)") == "0|0|0"
    });
    eventually("the change table is purged", || {
        pipeline.source.value("SELECT count(*) < 2000 FROM redotrail_changes") == "1"
    });
}

#[test]
fn a_purged_change_table_does_not_reuse_ids() {
    let pipeline = pipeline("CREATE TABLE t (v)");
    pipeline.apply(&["INSERT INTO t VALUES ('a'), ('b')"]);
    eventually("the change table is purged", || {
        pipeline.source.value("SELECT count(*) FROM redotrail_changes") == "1"
    });
    pipeline.ok("KILL ext1");
    pipeline.source.run("INSERT INTO t VALUES ('c')");
    pipeline.ok("START ext1");
    pipeline.assert_equal(&["t"]);
}

#[test]
fn rows_deleted_from_the_change_table_are_noticed() {
    let pipeline = pipeline("CREATE TABLE t (v)");
    pipeline.ok("STOP ext1");
    pipeline.source.run("INSERT INTO t VALUES ('a'), ('b'); DELETE FROM redotrail_changes WHERE v1 = 'a'");
    pipeline.run(&["START ext1"], "");
    assert_has(&pipeline.abend_of("ext1"), &["was deleted before it was captured"]);
    assert_eq!(pipeline.target.table("t"), [""; 0]);
}

#[test]
fn a_restored_source_is_noticed_however_far_it_was_written_again() {
    for (writes, is_running) in [(0, false), (1, false), (5, false), (5, true)] {
        let pipeline = pipeline("CREATE TABLE t (v)");
        let (file, copy) = (pipeline.source.file(), pipeline.root.join("copy.db"));
        pipeline.source.run(&format!("INSERT INTO t VALUES ('a'); VACUUM INTO '{}'", copy.display()));
        pipeline.apply(&["INSERT INTO t VALUES ('b')"]);
        let restored = rusqlite::Connection::open(&copy).unwrap();
        (0..writes).for_each(|_| restored.execute_batch("INSERT INTO t VALUES ('other')").unwrap());
        pipeline.ok(if is_running { "" } else { "STOP ext1" });
        ["db-wal", "db-shm"]
            .iter()
            .for_each(|extension| drop(fs::remove_file(file.with_extension(extension))));
        fs::rename(&copy, &file).unwrap();

        pipeline.run(&["START ext1"], "");
        assert_has(&pipeline.abend_of("ext1"), &["restored to an earlier state", "BEGIN NOW"]);
        pipeline.fails("WAIT rep1, TIMEOUT 100");
        pipeline.ok("ALTER EXTRACT ext1, BEGIN NOW\nSTART ext1");
        pipeline.apply(&["INSERT INTO t VALUES ('z')"]);
        assert_eq!(pipeline.target.table("t"), ["a", "b", "z"]);
        assert_has(&pipeline.log(), &["The extract was repositioned"]);
    }
}

#[test]
fn a_rebuilt_table_gets_triggers_and_is_loaded_again() {
    let pipeline = pipeline("CREATE TABLE t (id, a)");
    pipeline.ok("STOP ext1");
    pipeline.source.run("INSERT INTO t VALUES (0, 0); CREATE TABLE n AS SELECT * FROM t; DROP TABLE t; ALTER TABLE n RENAME TO t");
    pipeline.source.run("INSERT INTO t VALUES ('unlogged', 0)");
    pipeline.ok("START ext1");
    pipeline.apply(&["INSERT INTO t VALUES (1, 2)"]);
    pipeline.assert_equal(&["t"]);
}

#[test]
fn deleting_the_extract_and_trandata_leaves_nothing_of_ours() {
    let pipeline = pipeline("CREATE TABLE t (v); CREATE VIRTUAL TABLE words USING fts5 (w)");
    pipeline.apply(&["INSERT INTO t VALUES (1); INSERT INTO words VALUES ('x')"]);
    assert_has(&pipeline.log(), &["main.words cannot be captured"]);
    pipeline.ok("STOP ER *\nDELETE ER *!");
    pipeline.source.run("INSERT INTO t VALUES (2)");
    assert_eq!(pipeline.source.value("SELECT count(*) FROM redotrail_changes"), "0");
    pipeline.ok(&format!("DBLOGIN SOURCEDB {}\nDELETE SCHEMATRANDATA main", pipeline.source.url()));
    assert_eq!(pipeline.source.rows("SELECT name FROM sqlite_master WHERE name LIKE 'redotrail%'"), [""; 0]);
    assert_eq!(pipeline.target.table("redotrail_checkpoints"), [""; 0]);
}

#[test]
fn an_edited_parameter_file_changes_nothing_until_the_extract_starts() {
    let pipeline =
        Pipeline::planned(Sqlite, Sqlite, ["CREATE TABLE t (v); CREATE TABLE u (v)"; 2], &Plan::default());
    pipeline.edit("ext1", "main.*", "main.u");
    pipeline.sync();
    assert_eq!(pipeline.source.value("SELECT wanted FROM redotrail_readers"), r#"["t","u"]"#);
}

#[test]
fn two_extracts_share_a_source_and_the_slower_keeps_its_changes() {
    let pipeline = pipeline("CREATE TABLE t (v)");
    pipeline.target.run("CREATE TABLE second (v)");
    pipeline.write(
        "dirprm/ext2.prm",
        pipeline.read("dirprm/ext1.prm").replace("ext1", "ext2").replace("/aa", "/bb"),
    );
    pipeline.write(
        "dirprm/rep2.prm",
        format!("REPLICAT rep2\nTARGETDB {}\nMAP t, TARGET second;", pipeline.target.url()),
    );
    pipeline.ok("ADD EXTRACT ext2\nADD EXTTRAIL bb, EXTRACT ext2\nADD REPLICAT rep2, EXTTRAIL bb");
    pipeline.apply(&["INSERT INTO t VALUES (1), (2)"]);
    eventually("the first has purged", || {
        pipeline.source.value(
            "SELECT max(acknowledged) = (SELECT max(id) FROM redotrail_changes) FROM redotrail_readers",
        ) == "1"
    });
    pipeline.ok("START ER *\nWAIT rep2, TIMEOUT 100");
    assert_eq!(pipeline.target.table("second"), ["1", "2"]);
}

#[test]
fn a_database_or_folder_that_cannot_be_written_is_named_before_anything_is_changed() {
    let copy = Copy::between(Db::new(Sqlite), Db::new(Sqlite));
    copy.source.run("CREATE TABLE t (id integer PRIMARY KEY)");
    let replicate = || {
        // Root is held to a file's mode only without this capability.
        let mut command = Command::new("setpriv");
        command.args(rustix::process::geteuid().is_root().then_some("--bounding-set=-dac_override"));
        command.arg(copy.binary().get_program()).arg("--home").arg(&copy.root).args(copy.arguments(&[]));
        String::from_utf8(command.output().unwrap().stderr).unwrap()
    };
    for db in [&copy.source, &copy.target] {
        let file = fs::canonicalize(db.url().strip_prefix("sqlite:").unwrap()).unwrap();
        for path in [file.parent().unwrap(), &file] {
            let mode = fs::metadata(path).unwrap().permissions();
            fs::set_permissions(path, fs::Permissions::from_mode(0o555)).unwrap();
            let said = replicate();
            fs::set_permissions(path, mode).unwrap();
            assert_has(
                &said,
                &["nothing was changed", &format!("{} cannot be written. Let", path.display())],
            );
        }
    }
}
