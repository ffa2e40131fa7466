//! Damaged, lost and purged trails, as an operator meets them.

use std::fs;

use crate::support::Engine::Sqlite;
use crate::support::*;

/// A stopped replicat before three files, which hold the rows 1, 2 and 3.
fn three_files() -> Pipeline {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n, pad)");
    for n in 1..=3 {
        pipeline.gather(&[&format!("INSERT INTO t VALUES ({n}, randomblob(2000))")]);
        pipeline.ok("STOP ext1\nSTART ext1");
    }
    pipeline
}

fn damage_stops_the_reader(damage: fn(Vec<u8>) -> Option<Vec<u8>>, said: &str) {
    let pipeline = three_files();
    let path = &pipeline.trail_files()[1];
    let intact = fs::read(path).unwrap();
    fs::remove_file(path).unwrap();
    damage(intact.clone()).into_iter().for_each(|bytes| fs::write(path, bytes).unwrap());
    pipeline.run(&["START rep1"], "");
    assert_has(&pipeline.abend_of("rep1"), &["dirdat/aa000000001", " offset ", said]);
    assert_eq!(pipeline.target.rows("SELECT n FROM t"), ["1"]);
    fs::write(path, intact).unwrap();
    pipeline.ok("START rep1");
    pipeline.assert_equal(&["t"]);
}

#[test]
fn a_flipped_bit_stops_the_reader() {
    let flip = |mut bytes: Vec<u8>| {
        bytes[1500] ^= 4;
        Some(bytes)
    };
    damage_stops_the_reader(flip, "fails its checksum");
}

#[test]
fn a_cut_file_stops_the_reader() {
    damage_stops_the_reader(|bytes| Some(bytes[..1500].to_vec()), "cut short");
}

#[test]
fn a_missing_file_stops_the_reader() {
    damage_stops_the_reader(|_| None, "is missing");
}

#[test]
fn an_extract_does_not_go_on_after_losing_its_trail() {
    let pipeline = three_files();
    pipeline.ok("STOP ext1");
    fs::remove_file(pipeline.trail_files().pop().unwrap()).unwrap();
    assert_has(&pipeline.fails("START ext1"), &["aa000000003 is missing"]);
    fs::remove_dir_all(pipeline.root.join("dirdat")).unwrap();
    assert_has(&pipeline.fails("START ext1"), &["has lost changes"]);
    pipeline.ok("ALTER EXTRACT ext1, BEGIN NOW\nSTART ext1");
    assert_has(&pipeline.fails("START rep1"), &["started again", "EXTSEQNO 0"]);
    pipeline.ok("ALTER REPLICAT rep1, EXTSEQNO 0\nSTART rep1");
    pipeline.apply(&["INSERT INTO t VALUES (4, NULL)"]);
    assert_eq!(pipeline.target.table("t"), ["4|NULL"]);
}

#[test]
fn deleting_a_trail_in_use_stops_both_its_groups_before_anything_is_acknowledged() {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n)");
    pipeline.apply(&["INSERT INTO t VALUES (1)"]);
    fs::remove_file(&pipeline.trail_files()[0]).unwrap();
    pipeline.source.run("INSERT INTO t VALUES (2)");
    assert_has(&pipeline.abend_of("ext1"), &["aa000000000 is missing"]);
    assert_eq!(pipeline.source.value("SELECT count(*) FROM redotrail_changes WHERE id > (SELECT acknowledged FROM redotrail_readers) AND v1 = 2"), "1");
    fs::remove_dir_all(pipeline.root.join("dirdat")).unwrap();
    assert_has(&pipeline.abend_of("rep1"), &["were deleted"]);
}

#[test]
fn starting_afresh_gets_past_damage_in_the_newest_file() {
    let pipeline = three_files();
    pipeline.gather(&["INSERT INTO t VALUES (4, randomblob(2000))"]);
    pipeline.ok("STOP ext1");
    let path = pipeline.trail_files().pop().unwrap();
    fs::write(&path, &fs::read(&path).unwrap()[..1500]).unwrap();
    assert_has(&pipeline.fails("START ext1"), &["aa000000003 is damaged"]);
    pipeline.ok("ALTER EXTRACT ext1, BEGIN NOW\nALTER REPLICAT rep1, BEGIN NOW\nLOAD REPLICAT rep1, REPLACE\nSTART ER *");
    pipeline.apply(&["INSERT INTO t VALUES (5, NULL)"]);
    pipeline.assert_equal(&["t"]);
}

/// A power cut can take from the trail what a replicat has already applied. Putting back a copy of
/// the home's files, and of the source as it was before it heard of later progress, does the same.
fn replicat_ahead_of_its_trail(second_row_again: &str) -> Pipeline {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n)");
    pipeline.apply(&["INSERT INTO t VALUES (1)"]);
    pipeline.ok("STOP ER *\nSHELL mkdir saved && cp -a dirdat dirchk saved");
    let source = pipeline.source.file().display().to_string();
    pipeline.ok(&format!("SHELL cp {source} saved/source.db\nSTART ER *"));
    pipeline.apply(&["INSERT INTO t VALUES (2)"]);
    pipeline.ok("KILL ER *\nSHELL rm -r dirdat && cp -a saved/dirdat saved/dirchk .");
    pipeline.ok(&format!("SHELL rm -f {source}* && cp saved/source.db {source}"));
    pipeline.source.run(&format!("INSERT INTO t VALUES ({second_row_again}); INSERT INTO t VALUES (3)"));
    pipeline.run(&["START ER *"], "");
    pipeline
}

#[test]
fn changes_captured_again_in_other_groupings_are_not_applied_again() {
    replicat_ahead_of_its_trail("2").assert_equal(&["t"]);
}

#[test]
fn other_changes_at_applied_positions_stop_the_replicat() {
    let pipeline = replicat_ahead_of_its_trail("'other'");
    assert_has(&pipeline.abend_of("rep1"), &["does not have the changes that were applied"]);
    assert_eq!(pipeline.target.table("t"), ["1", "2"]);
}

#[test]
fn files_are_purged_only_behind_every_reader() {
    let pipeline = three_files();
    pipeline.write(
        "dirprm/rep2.prm",
        format!("REPLICAT rep2\nTARGETDB {}\nMAP none, TARGET none;", pipeline.target.url()),
    );
    pipeline.write("dirprm/mgr.prm", "PURGEOLDEXTRACTS ./dirdat/*, USECHECKPOINTS, MINKEEPFILES 2");
    pipeline.ok("ADD REPLICAT rep2, EXTTRAIL aa, EXTSEQNO 1\nREFRESH MANAGER\nSTART rep1");
    pipeline.sync();
    pipeline.ok("STOP rep1");
    eventually("the first file goes", || pipeline.trail_files().len() == 3);
    assert_has(&pipeline.fails("ADD REPLICAT rep3, EXTTRAIL aa"), &["was purged", "EXTSEQNO 1"]);
    assert_has(&pipeline.fails("ALTER REPLICAT rep2, BEGIN 2020-01-01 00:00"), &["were purged"]);
    pipeline.ok("START rep2\nWAIT rep2, TIMEOUT 100");
    eventually("the second file goes", || pipeline.trail_files().len() == 2);
    assert!(pipeline.trail_files()[0].ends_with("aa000000002"));
}

#[test]
fn a_replicat_can_be_moved_to_a_file_and_offset() {
    let pipeline = three_files();
    pipeline.ok("ALTER REPLICAT rep1, EXTSEQNO 2\nSTART rep1");
    pipeline.apply(&["INSERT INTO t VALUES (4, NULL)"]);
    let at = pipeline.group("rep1")["trails"][0].clone();
    pipeline.apply(&["INSERT INTO t VALUES (5, NULL)"]);
    pipeline.ok(&format!(
        "STOP rep1\nALTER REPLICAT rep1, EXTSEQNO {}, EXTRBA {}\nSTART rep1",
        at["seqno"], at["rba"]
    ));
    pipeline.sync();
    assert_eq!(pipeline.target.rows("SELECT n FROM t"), ["3", "4", "5", "5"]);
    pipeline.run(&[], "STOP rep1\nALTER REPLICAT rep1, EXTSEQNO 1, EXTRBA 900\nSTART rep1");
    assert_has(&pipeline.abend_of("rep1"), &["no block starts at offset 900"]);
}

#[test]
fn an_offset_inside_a_transaction_does_not_apply_its_tail() {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n)");
    pipeline.gather(&["WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500) INSERT INTO t SELECT randomblob(1000) FROM n"]);
    pipeline.run(&[], "ALTER REPLICAT rep1, EXTSEQNO 0, EXTRBA 200000\nSTART rep1");
    let said = pipeline.abend_of("rep1");
    pipeline.ok(&format!(
        "ALTER REPLICAT rep1, EXTSEQNO 0, EXTRBA {}\nSTART rep1",
        said.rsplit(' ').next().unwrap()
    ));
    pipeline.apply(&["INSERT INTO t VALUES (1)"]);
    assert_eq!(pipeline.target.table("t"), ["1"]);
}

#[test]
fn a_replaced_target_is_noticed_and_a_restored_one_catches_up() {
    let pipeline = three_files();
    let target = pipeline.target.file().display().to_string();
    pipeline.ok(&format!("SHELL cp {target} before.db\nSTART rep1\nWAIT rep1, TIMEOUT 100\nSTOP rep1\nSHELL cp before.db {target}\nSTART rep1"));
    pipeline.assert_equal(&["t"]);
    pipeline.ok("STOP rep1");
    pipeline.target.run("DROP TABLE redotrail_checkpoints");
    assert_has(&pipeline.fails("START rep1"), &["has no checkpoint of this replicat"]);
}

#[test]
fn a_failed_write_ends_the_extract_and_loses_nothing() {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n)");
    pipeline.ok("STOP ext1");
    pipeline.source.run("INSERT INTO t VALUES (1)");
    // With a limit on file size, space for the trail cannot be reserved.
    let script = format!(
        "trap '' XFSZ; ulimit -f 1024; exec {} extract PARAMFILE dirprm/ext1.prm",
        env!("CARGO_BIN_EXE_redotrail")
    );
    assert_has(&pipeline.fails(&format!("SHELL {script}")), &["cannot write trail file"]);
    assert_eq!(pipeline.group("ext1")["status"], "ABENDED");
    pipeline.ok("START ext1");
    pipeline.assert_equal(&["t"]);
}

#[test]
fn trail_files_are_compressed_and_rolled() {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n, pad)");
    pipeline.apply(&["WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 30000) INSERT INTO t SELECT randomblob(100), zeroblob(900) FROM n"]);
    pipeline.ok("STOP ext1");
    let sizes: Vec<u64> = pipeline.trail_files().iter().map(|file| file.metadata().unwrap().len()).collect();
    assert!((3..6).contains(&sizes.len()) && sizes.iter().all(|size| *size < 1_200_000), "{sizes:?}");
}
