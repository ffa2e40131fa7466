//! Schema changes between any two engines, and the parameters that steer them.

use crate::support::Engine::{Postgres, Sqlite};
use crate::support::*;

fn has_index(db: &Db, name: &str) -> bool {
    db.dump().iter().any(|statement| statement.contains("INDEX") && statement.contains(name))
}

fn tables_columns_and_indexes_are_followed_in_order_with_the_rows(source: Engine, target: Engine) {
    let copy = Copy::of(
        source,
        target,
        "CREATE TABLE t (id integer PRIMARY KEY, a varchar(9)); INSERT INTO t VALUES (1, 'x')",
    );
    for statements in [
        &[
            "ALTER TABLE t ADD b integer NOT NULL DEFAULT -7",
            "INSERT INTO t VALUES (2, 'y', 3)",
            "UPDATE t SET a = 'z' WHERE id = 1",
        ][..],
        &[
            "ALTER TABLE t RENAME a TO c",
            "UPDATE t SET c = 'w' WHERE id = 2",
            "CREATE INDEX by_c ON t (c DESC)",
        ],
        &[
            "ALTER TABLE t RENAME TO u",
            "INSERT INTO u VALUES (3, 'v', 4)",
            "CREATE TABLE t (n integer REFERENCES u (id))",
            "INSERT INTO t VALUES (3)",
        ],
    ] {
        copy.source.run_each(statements);
        copy.assert_same();
    }
    assert!(has_index(&copy.target, "by_c") && !copy.log().contains("to be loaded again"));
    assert!(copy.target.session().try_run("INSERT INTO u VALUES (9, 'q', NULL)").is_err());
    copy.source.run_each(&[&copy.source.drop_index("by_c", "u"), "UPDATE u SET c = 'same'", "DROP TABLE t"]);
    copy.assert_same();
    assert!(!has_index(&copy.target, "by_c"));
}

on_every_pair!(tables_columns_and_indexes_are_followed_in_order_with_the_rows);

fn rules_choose_the_changes_and_the_others_are_logged(engine: Engine) {
    let copy = Copy::of(engine, engine, "CREATE TABLE kept (n integer); CREATE TABLE gone (n integer)");
    copy.edit(
        "emain",
        "DDL INCLUDE MAPPED",
        "DDL INCLUDE MAPPED &\n EXCLUDE OPTYPE DROP OBJNAME kep* &\n EXCLUDE OBJTYPE 'index' OBJNAME no_*",
    );
    copy.edit("rmain", "-- Where", "DDL EXCLUDE OBJTYPE VIEW\n--");
    copy.apply(&[
        "CREATE INDEX no_1 ON kept (n)",
        "CREATE INDEX yes_1 ON kept (n)",
        "CREATE VIEW v AS SELECT 1 AS one",
    ]);
    copy.apply(&["DROP TABLE kept", "DROP TABLE gone"]);
    assert_eq!(
        (copy.target.tables(), copy.target.columns("kept")),
        (vec!["\"kept\"".to_owned()], vec!["\"n\"".to_owned()])
    );
    assert!(has_index(&copy.target, "yes_1") && !has_index(&copy.target, "no_1"));
    let schema = copy.source.schema();
    for statement in ["DROP TABLE {}.kept", "CREATE INDEX {}.no_1", "CREATE VIEW {}.v"] {
        assert_has(&copy.log(), &[&(statement.replace("{}", schema) + " is not replicated")]);
    }
}

fn a_refused_change_stops_the_replicat_unless_ddlerror_says_otherwise(engine: Engine) {
    let copy = Copy::of(engine, engine, "CREATE TABLE t (n integer)");
    copy.target.run("INSERT INTO t VALUES (1), (1)");
    copy.source.run("CREATE UNIQUE INDEX once ON t (n)");
    assert_has(&copy.abend_of("rmain"), &["cannot create index once", "DDLERROR"]);
    copy.edit("rmain", "-- Where", "DDLERROR DEFAULT IGNORE INCLUDE OBJTYPE INDEX\n--");
    copy.apply(&["INSERT INTO t VALUES (2)"]);
    assert_eq!(copy.target.table("t"), ["1", "1", "2"]);
    assert_has(&copy.log(), &["DDLERROR ignores"]);
}

fn a_change_that_was_made_on_the_target_first_does_no_harm(engine: Engine) {
    let copy = Copy::of(engine, engine, "CREATE TABLE t (n integer); CREATE TABLE gone (n integer)");
    let migration = "ALTER TABLE t ADD m integer; ALTER TABLE t RENAME n TO k; CREATE TABLE u (n integer); CREATE INDEX i ON u (n); DROP TABLE gone";
    copy.target.run(migration);
    copy.source.run(migration);
    copy.sync();
    copy.source.run("INSERT INTO t VALUES (1, 2); INSERT INTO u VALUES (3)");
    copy.assert_same();
}

fn a_table_that_others_feed_or_that_keeps_history_loses_nothing(engine: Engine) {
    let source = "CREATE TABLE x1 (n integer); CREATE TABLE x2 (n integer); CREATE TABLE h (n integer)";
    let plan = Plan {
        extract: "DDL",
        replicat: "MAP x*, TARGET merged;\nIGNOREDELETES\nMAP h, TARGET h;",
        ..Plan::default()
    };
    let pipeline = Pipeline::planned(
        engine,
        engine,
        [source, "CREATE TABLE merged (n integer); CREATE TABLE h (n integer)"],
        &plan,
    );
    pipeline.apply(&["ALTER TABLE x1 ADD m integer; INSERT INTO x1 VALUES (1, 2); INSERT INTO h VALUES (3)"]);
    pipeline.apply(&["DROP TABLE x1; DROP TABLE h"]);
    assert_eq!([pipeline.target.table("merged"), pipeline.target.table("h")].concat(), ["1|2", "3"]);
}

/// The triggers block DROP COLUMN, and vanish in a rebuild.
fn sqlite_s_migrations_lose_no_row(target: Engine) {
    let copy = Copy::of(
        Sqlite,
        target,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT, gone TEXT); CREATE INDEX by_a ON t (a); INSERT INTO t VALUES (1, '5', 'g')",
    );
    assert!(copy.source.session().try_run("ALTER TABLE t DROP COLUMN gone").is_err());
    let login = format!("DBLOGIN SOURCEDB {}", copy.urls[0]);
    assert_has(&copy.ok(&format!("{login}\nLIFT TRIGGERS t")), &["are lifted"]);
    copy.source.run("ALTER TABLE t DROP COLUMN gone; INSERT INTO t VALUES (2, '6')");
    assert_has(&copy.fails("WAIT rmain, TIMEOUT 0"), &["RESTORE TRIGGERS"]);
    copy.ok(&format!("{login}\nRESTORE TRIGGERS"));
    copy.assert_same();
    copy.apply(&["CREATE TABLE child (t INTEGER REFERENCES t); INSERT INTO child VALUES (1)"]);
    let rebuild = |column: &str| {
        format!(
            "CREATE TABLE n (id INTEGER PRIMARY KEY, a INTEGER NOT NULL, {column} TEXT); INSERT INTO n (id, a) SELECT id, a * 2 FROM t"
        )
    };
    let off = "PRAGMA foreign_keys = OFF";
    let swap = "DROP TABLE t; ALTER TABLE n RENAME TO t; INSERT INTO t (a) VALUES (3)";
    copy.source.run(&format!("{off}; BEGIN; {}; {swap}; COMMIT", rebuild("b")));
    copy.assert_same();
    copy.apply(&[&rebuild("c")]);
    copy.source.run_each(&[off, swap]);
    copy.assert_same();
    copy.apply(&[off, &rebuild("d"), "DROP TABLE t"]);
    copy.source.run("ALTER TABLE n RENAME TO t");
    copy.assert_same();
    assert_eq!(copy.target.table("t").len(), 4);
    assert_has(&copy.target.dump().concat(), &["REFERENCES"]);
}

fn a_table_that_gets_only_some_operations_is_never_emptied_for_a_load(target: Engine) {
    for (extract, replicat) in [("IGNOREDELETES", ""), ("", "IGNOREINSERTS")] {
        let plan = Plan { extract, replicat, ..Plan::default() };
        let pipeline = Pipeline::planned(
            Sqlite,
            target,
            ["CREATE TABLE t (n integer)", "CREATE TABLE t (n integer); INSERT INTO t VALUES (1)"],
            &plan,
        );
        pipeline.apply(&["BEGIN; DROP TABLE t; CREATE TABLE t (n integer); COMMIT"]);
        assert_eq!(pipeline.target.table("t"), ["1"]);
        assert_has(&pipeline.log(), &["is not loaded again"]);
    }
}

on_each_engine!(
    a_table_that_gets_only_some_operations_is_never_emptied_for_a_load,
    rules_choose_the_changes_and_the_others_are_logged,
    a_refused_change_stops_the_replicat_unless_ddlerror_says_otherwise,
    a_change_that_was_made_on_the_target_first_does_no_harm,
    a_table_that_others_feed_or_that_keeps_history_loses_nothing,
    sqlite_s_migrations_lose_no_row,
);

#[test]
fn odd_defaults_and_a_rebuild_leave_the_target_s_own_columns_alone() {
    let copy = Copy::of(
        Sqlite,
        Sqlite,
        "CREATE TABLE t (id INTEGER PRIMARY KEY, r DEFAULT ((random())), gone NOT NULL); INSERT INTO t VALUES (1, 2, 3)",
    );
    copy.apply(&["ALTER TABLE t ADD s TEXT DEFAULT pending"]);
    copy.assert_same();
    copy.target.run("ALTER TABLE t ADD own DEFAULT 7");
    copy.apply(&["BEGIN; CREATE TABLE n (id INTEGER PRIMARY KEY, s TEXT); INSERT INTO n SELECT id, s FROM t; DROP TABLE t; ALTER TABLE n RENAME TO t; COMMIT"]);
    assert_eq!(copy.target.table("t"), ["1|pending|7"]);
}

#[test]
fn a_row_that_replace_removes_for_a_new_index_goes_on_the_target_too() {
    let copy =
        Copy::of(Sqlite, Sqlite, "CREATE TABLE t (id INTEGER PRIMARY KEY, w); INSERT INTO t VALUES (1, 5)");
    copy.ok("STOP emain");
    copy.source.run("CREATE UNIQUE INDEX u ON t (w); INSERT OR REPLACE INTO t VALUES (2, 5)");
    copy.ok("START emain");
    copy.assert_same();
}

#[test]
fn what_a_legacy_rename_leaves_behind_stays_behind() {
    let copy = Copy::of(
        Sqlite,
        Sqlite,
        "CREATE TABLE p (id INTEGER PRIMARY KEY); CREATE TABLE c (p REFERENCES p); CREATE VIEW v AS SELECT id FROM p",
    );
    copy.apply(&[
        "PRAGMA foreign_keys = OFF; PRAGMA legacy_alter_table = ON",
        "BEGIN; ALTER TABLE p RENAME TO old; CREATE TABLE p (id INTEGER PRIMARY KEY); INSERT INTO p VALUES (1); COMMIT",
    ]);
    copy.assert_same();
    assert_eq!(copy.target.table("v"), ["1"]);
}

#[test]
fn a_table_that_is_made_anew_while_only_another_extract_runs_brings_its_rows() {
    let copy = Copy::of(Sqlite, Sqlite, "CREATE TABLE a (n); CREATE TABLE b (n)");
    assert_eq!(
        copy.run(&["replicate", &copy.urls[0], "sqlite:a.db", "--table", "a", "--name", "one"], "").status,
        0
    );
    copy.ok("STOP emain");
    for statement in ["DROP TABLE b", "CREATE TABLE b (n); INSERT INTO b VALUES (2)"] {
        copy.source.run(statement);
        copy.ok("WAIT rone");
    }
    copy.ok("START emain");
    copy.assert_same();
}

with_server! {
    fn sqlite_s_table_is_rebuilt_for_what_it_cannot_alter_and_keeps_what_is_its_own() {
        let copy = Copy::between(Db::new(Postgres), Db::new(Sqlite));
        copy.source.run("CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (id int PRIMARY KEY, a text NOT NULL, b int); INSERT INTO p VALUES (1); INSERT INTO t VALUES (1, 'x', 1)");
        copy.target.run("CREATE TABLE t (id INTEGER PRIMARY KEY, a TEXT NOT NULL CHECK (a <> 'no'), b INTEGER); CREATE INDEX own ON t (b); CREATE VIEW v AS SELECT a FROM t");
        copy.replicate(&[]);
        copy.apply(&[
            "ALTER TABLE t ALTER a DROP NOT NULL, ALTER b SET DEFAULT 4, ALTER b SET NOT NULL, ADD FOREIGN KEY (b) REFERENCES p, ADD UNIQUE (a)",
            "ALTER TABLE t ADD at timestamptz DEFAULT now(); INSERT INTO t VALUES (2, NULL, 1)",
            "ALTER TABLE p DROP CONSTRAINT p_pkey CASCADE; INSERT INTO p VALUES (1)",
        ]);
        copy.assert_same();
        assert_has(&copy.target.dump().concat(), &["idINTEGERPRIMARYKEY,aTEXTCHECK(a<>'no'),bINTEGERNOTNULLDEFAULT4,atTIMESTAMPTZTEXT)", "own", "t_a_key"]);
        assert_eq!(copy.target.table("v"), ["NULL", "x"]);
    }
}
