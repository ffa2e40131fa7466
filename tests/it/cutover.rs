//! Sequences, and CUTOVER.

use crate::support::Engine::{Postgres, Sqlite};
use crate::support::*;

fn counted(source: Engine) -> String {
    let key = match source {
        Sqlite => "INTEGER PRIMARY KEY AUTOINCREMENT",
        Postgres => "serial PRIMARY KEY",
        _ => "integer AUTO_INCREMENT PRIMARY KEY",
    };
    format!("CREATE TABLE t (id {key}, n integer); INSERT INTO t (n) VALUES (1)")
}

fn the_way_back_needs_no_load_and_numbers_go_on(source: Engine, target: Engine) {
    let copy = Copy::of(source, target, &counted(source));
    copy.source.run("INSERT INTO t (n) VALUES (2), (3); DELETE FROM t WHERE n = 3");
    assert_has(&copy.ok("CUTOVER rmain, REVERSE"), &["GO: the application", "RMAIN_BACK"]);
    copy.target.run("INSERT INTO t (n) VALUES (4); UPDATE t SET n = 0 WHERE id = 1; ALTER TABLE t ADD m integer; CREATE TABLE u (n integer)");
    copy.ok("WAIT rmain_back, TIMEOUT 100");
    for db in [&copy.source, &copy.target] {
        assert_eq!([db.table("t"), db.table("u")].concat(), ["1|0|NULL", "2|2|NULL", "4|4|NULL"]);
    }
    assert_eq!(copy.json("INFO ER *")["groups"].as_array().unwrap().len(), 2);
    assert_has(&copy.refused(&[]), &["was cut over"]);
    copy.ok("CUTOVER rmain_back, REVERSE");
    copy.apply(&["INSERT INTO t (n) VALUES (5)"]);
    assert_eq!(copy.target.value("SELECT id FROM t WHERE n = 5"), "5");
    copy.ok("REMOVE CONFIGURATION");
    for dump in [&copy.source, &copy.target].map(|db| db.whole_dump().concat()) {
        assert!(!dump.contains("redotrail") && !dump.contains("REPLICA IDENTITY"), "{dump}");
    }
}

fn drift_and_a_stopped_replicat_are_no_go(source: Engine, target: Engine) {
    let copy = Copy::between(Db::new(source), Db::new(target));
    copy.source.run(&counted(source));
    copy.replicate(&["--no-ddl"]);
    copy.source.run("ALTER TABLE t ADD lost integer; CREATE TABLE u (n integer)");
    copy.target.run("ALTER TABLE t ADD own integer");
    let verdict = copy.json("CUTOVER rmain, REVERSE");
    assert_eq!(
        (&verdict["go"], &verdict["ok"], &verdict["reverse"]),
        (&false.into(), &false.into(), &serde_json::Value::Null)
    );
    assert_has(
        &verdict["problems"].to_string(),
        &["column lost of", "u is missing on the target", "column own of"],
    );
    assert_has(&copy.ok("CUTOVER rmain, IGNOREDRIFT"), &["column lost of", "GO: the application"]);
    copy.ok("STOP rmain");
    copy.source.run("DELETE FROM t");
    assert_has(&copy.fails("CUTOVER rmain"), &["NO-GO", "not currently running"]);
}

on_every_pair!(the_way_back_needs_no_load_and_numbers_go_on, drift_and_a_stopped_replicat_are_no_go);

with_server! {
    fn what_the_application_would_miss_is_no_go() {
        let copy = Copy::of(Postgres, Postgres,
            "CREATE ROLE app; CREATE TABLE t (n int DEFAULT 1); ALTER TABLE t ENABLE ROW LEVEL SECURITY; GRANT SELECT ON t TO app;
             CREATE MATERIALIZED VIEW m AS SELECT 1 AS one; CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int)");
        copy.target.run("ALTER TABLE t DISABLE ROW LEVEL SECURITY, ALTER n DROP DEFAULT; REVOKE ALL ON t FROM app; REFRESH MATERIALIZED VIEW m WITH NO DATA");
        let verdict = copy.json("CUTOVER rmain");
        assert_has(&verdict["problems"].to_string(), &["lacks its row security", "n of public.t has no default", "public.m is not refreshed"]);
        assert_has(&verdict["notices"].to_string(), &["lacks some of its grants", "1 warnings", "The last: aggregate"]);
    }

    fn a_way_back_that_is_cut_short_never_runs_beside_the_way_there() {
        let copy = Copy::of(Postgres, Sqlite, &counted(Postgres));
        // The forward extract cannot be removed while somebody has its journal locked.
        let mut blocker = copy.source.session();
        blocker.run(&copy.source.value("SELECT format('BEGIN; LOCK redotrail.%I IN ACCESS SHARE MODE', pubname) FROM pg_publication"));
        let mut command = copy.binary().arg("CUTOVER rmain, REVERSE").stdout(std::process::Stdio::null()).spawn().unwrap();
        eventually("the way back runs", || copy.json("INFO rmain_back")["groups"][0]["status"] == "RUNNING");
        command.kill().and_then(|()| command.wait()).unwrap();
        blocker.run("ROLLBACK");
        assert_has(&copy.fails("START rmain"), &["CUTOVER RMAIN, REVERSE"]);
        assert_has(&copy.ok("CUTOVER rmain, REVERSE"), &["GO: the application"]);
        copy.target.run("INSERT INTO t (n) VALUES (2)");
        copy.ok("WAIT rmain_back, TIMEOUT 100");
        assert_eq!(copy.source.table("t"), ["1|1", "2|2"]);
        assert_eq!(copy.json("INFO ER *")["groups"].as_array().unwrap().len(), 2);
    }

    fn sequences_move_by_themselves_and_never_back() {
        let copy = Copy::between(Db::new(Postgres), Db::new(Postgres));
        copy.source.run("CREATE SEQUENCE down INCREMENT -1; CREATE SEQUENCE used; CREATE SEQUENCE named; CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, n int DEFAULT nextval('used'))");
        copy.target.run("CREATE SEQUENCE named");
        copy.replicate(&["--table", "t", "--table", "*"]);
        copy.source.run("INSERT INTO t DEFAULT VALUES; SELECT setval('down', -5), setval('named', 70, false)");
        eventually("the sequences move", || copy.target.value("SELECT last_value FROM down") == "-5");
        copy.target.run("SELECT setval('used', 900)");
        copy.source.run("INSERT INTO t DEFAULT VALUES");
        assert_eq!(copy.json("SYNC SEQUENCES rmain")["sequences"], 4);
        assert_eq!(copy.target.value("SELECT nextval('t_id_seq'), nextval('used'), nextval('named'), nextval('down')"), "3|901|70|-6");
    }

    fn what_the_log_does_not_carry_is_copied_once_writers_have_ended() {
        let copy = Copy::of(Postgres, Postgres,
            "CREATE ROLE app; CREATE TABLE t (n int); CREATE UNLOGGED TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (1);
             SELECT lo_from_bytea(7001, 'x'), lo_create(7002), lo_from_bytea(7003, convert_to(repeat('ab', 3000000), 'UTF8'));
             ALTER LARGE OBJECT 7001 OWNER TO app; GRANT SELECT ON LARGE OBJECT 7003 TO app");
        let mut open = copy.source.session();
        open.run("BEGIN; INSERT INTO t VALUES (1)");
        assert_has(&copy.fails("CUTOVER rmain"), &["open transactions"]);
        open.run("COMMIT");
        copy.target.run("SELECT lo_create(7002)");
        assert_has(&copy.fails("CUTOVER rmain"), &["large object 7002 of its own"]);
        copy.target.run("SELECT lo_unlink(7002)");
        copy.ok("CUTOVER rmain");
        copy.source.run("SELECT lo_put(7001, 0, 'y'); INSERT INTO u VALUES (2)");
        assert_has(&copy.fails("CUTOVER rmain"), &["an earlier CUTOVER said go"]);
        assert_has(&copy.ok("CUTOVER rmain, AGAIN"), &["Copied 3 large objects", "2 rows into the unlogged table"]);
        let large = "(SELECT oid, lomowner::regrole, lomacl, md5(lo_get(oid)) FROM pg_largeobject_metadata) l";
        for table in ["t", "u", large] {
            assert_eq!(copy.source.table(table), copy.target.table(table));
        }
    }
}
