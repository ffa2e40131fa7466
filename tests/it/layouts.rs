//! The output that monitoring scripts parse, read the way they read it.

use crate::support::Engine::Sqlite;
use crate::support::*;

fn busy() -> Pipeline {
    let pipeline = Pipeline::with_schema(Sqlite, Sqlite, "CREATE TABLE t (n); CREATE TABLE u (n)");
    pipeline.apply(&[
        "INSERT INTO t VALUES (1), (2), (3), (4)",
        "UPDATE t SET n = 0 WHERE n > 2",
        "DELETE FROM t WHERE n = 1",
        "INSERT INTO u VALUES (1)",
    ]);
    pipeline
}

/// Digits become 9, so that times and offsets can be compared by shape.
fn shape(text: &str) -> String {
    text.replace(|c: char| c.is_ascii_digit(), "9")
}

fn fields<'a>(text: &'a str, containing: &str) -> Vec<&'a str> {
    text.lines().find(|line| line.contains(containing)).unwrap().split_whitespace().collect()
}

#[test]
fn info_all_has_goldengate_s_columns_between_two_prompts() {
    let said = busy().ok("info all");
    let lines: Vec<String> = said.lines().skip_while(|line| !line.contains("Status")).map(shape).collect();
    let expected = [
        "Program     Status      Group       Lag at Chkpt  Time Since Chkpt",
        "",
        "MANAGER     RUNNING                               ",
        "EXTRACT     RUNNING     EXT9        99:99:99      99:99:99",
        "REPLICAT    RUNNING     REP9        99:99:99      99:99:99",
        "",
    ];
    assert_eq!(lines[..6], expected);
    assert!(lines.len() == 7 && lines[6].starts_with("GGSCI (") && lines[6].ends_with(") 9> "), "{said}");
    assert_eq!(["Status", "EXTRACT", "REPLICAT", "RBA"].map(|word| said.matches(word).count()), [1, 1, 1, 0]);
}

#[test]
fn info_has_one_replicat_line_and_one_rba_line_even_after_an_abend() {
    let pipeline = busy();
    pipeline.ok("ADD REPLICAT a_replicat_with_a_very_long_name, EXTTRAIL aa");
    let said = shape(&pipeline.ok("info replicat *"));
    assert_has(
        &said,
        &[
            "REPLICAT   REP9      Last Started 9999-99-99 99:99   Status RUNNING\nCheckpoint Lag       99:99:99 (updated 99:99:99 ago)\nProcess ID           9",
            "Log Read Checkpoint  File ./dirdat/aa999999999\n                     9999-99-99 99:99:99.999999  RBA 9",
            "REPLICAT   A_REPLICAT_WITH_A_VERY_LONG_NAME Initialized  9999-99-99 99:99   Status STOPPED",
            "                     First Record  RBA 9\n",
        ],
    );
    pipeline.ok("STOP rep1");
    pipeline.target.run("DROP TABLE redotrail_checkpoints");
    assert_has(&pipeline.fails("START rep1"), &["ALTER REPLICAT"]);
    let said = pipeline.ok("info rep1");
    assert_has(&said, &["Status ABENDED", "Cause "]);
    assert_eq!(["Status", "REPLICAT", "RBA"].map(|word| said.matches(word).count()), [1, 1, 1]);
}

#[test]
fn detail_and_showch_have_the_fields_that_scripts_take() {
    let pipeline = busy();
    let said = pipeline.ok("info * detail");
    let trail: Vec<&str> = said
        .lines()
        .skip_while(|line| !line.contains("Trail Name"))
        .nth(2)
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!([trail[0], trail[1], trail[3], trail[4]], ["./dirdat/aa", "0", "1", "EXTTRAIL"]);
    assert_eq!(trail[2], fields(&said[said.find("Log Read Checkpoint").unwrap()..], "RBA")[3]);
    assert_has(
        &said,
        &[
            "Report file          /",
            "dirprm/ext1.prm",
            "dirchk/EXT1.cpe",
            "dirchk/REP1.cpr",
            "Checkpoint table",
        ],
    );
    pipeline.ok("STOP rep1\nSTART rep1");
    let said = pipeline.ok("info rep1, showch 2");
    let startup = &said[said.find("Startup Checkpoint").unwrap()..];
    assert!(fields(startup, "RBA:")[1].parse::<u64>().unwrap() > 0);
    assert_has(startup, &["Sequence #: 0", "Recovery Checkpoint", "Current Checkpoint", "Timestamp: 2"]);
}

#[test]
fn stats_count_each_table_and_period() {
    let pipeline = busy();
    let block = "        Total inserts                                      4.00
        Total updates                                      2.00
        Total deletes                                      1.00
        Total upserts                                      0.00
        Total discards                                     0.00
        Total operations                                   7.00";
    let said = pipeline.ok("stats ext1, table main.t");
    assert_has(
        &said,
        &[
            "Sending STATS request to EXTRACT EXT1 ...\n\nStart of Statistics at ",
            "Output to ./dirdat/aa:\n\nExtracting from main.t to main.t:\n\n*** Total",
            block,
            "End of Statistics.",
        ],
    );
    assert_eq!(said.matches("statistics since").count(), 4);
    assert_has(
        &pipeline.ok("stats rep1, total"),
        &["Replicating from main.t to main.t:", block, "Replicating from main.u"],
    );
    assert_eq!(fields(&pipeline.ok("stats rep1, totalsonly *.*, total"), "inserts")[2], "5.00");
    assert_eq!(fields(&pipeline.ok("stats rep1, latest, reset"), "inserts")[2], "0.00");
    assert_has(
        &pipeline.ok("stats rep1, reportrate min\nsend rep1, report\nview report rep1"),
        &["Total inserts/minute:", block],
    );
}

#[test]
fn short_replies_logs_and_process_names_are_the_usual_ones() {
    let pipeline = busy();
    eventually("the replicat is at the end", || pipeline.json("LAG rep1")["groups"][0]["at_eof"] == true);
    let said = shape(&pipeline.ok("lag rep1\nsend replicat rep1 getlag\nsend rep1 status\nstatus er *\ninfo exttrail *\nsend mgr childstatus"));
    assert_has(
        &said,
        &[
            "Sending GETLAG request to REPLICAT REP9 ...\nLast record lag 9",
            " seconds.\nAt EOF, no more records to process.",
            "Current status: At EOF",
            "EXTRACT EXT9: RUNNING",
            "Seqno: 9",
        ],
    );
    let said = pipeline.ok("info mgr");
    assert_eq!(fields(&said, "Manager is running")[8], format!("{}).", pipeline.pid("mgr").unwrap()));
    let command_line =
        |name| pipeline.read(&format!("/proc/{}/cmdline", pipeline.pid(name).unwrap())).replace('\0', " ");
    assert_has(&command_line("mgr"), &[&format!("mgr PARAMFILE {}/dirprm/mgr.prm", pipeline.root.display())]);
    assert_has(&command_line("rep1"), &["rep1.prm PROCESSID REP1"]);

    pipeline.source.run("CREATE TABLE \"line\nbreak\" (n); INSERT INTO \"line\nbreak\" VALUES (1)");
    pipeline.abend_of("rep1");
    assert_has(&pipeline.fails("lag rep1"), &["not currently running"]);
    assert!(
        pipeline.log().lines().all(|line| shape(line).starts_with("9999-99-99 99:99:99  ")
            && shape(fields(line, "")[3]) == "RDT-99999")
    );
    assert_eq!(fields(&pipeline.log(), "ERROR")[3], "RDT-00300");
    assert_has(
        &pipeline.ok("stop mgr!\ninfo mgr"),
        &["Sending STOP request to MANAGER ...\nRequest processed.\nManager stopped.", "Manager is DOWN!"],
    );
}
