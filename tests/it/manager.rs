//! Processes: starting, restarting, adopting and stopping them.

use std::process::Stdio;

use rustix::process::Signal;

use crate::support::Engine::Sqlite;
use crate::support::*;

const T: &str = "CREATE TABLE t (id INTEGER PRIMARY KEY)";

fn added(home: Home, manager: &str) -> Pipeline {
    let (source, target) = Db::pair(Sqlite, Sqlite);
    source.run(T);
    target.run(T);
    Pipeline::add(home, source, target, &Plan { manager, ..Plan::default() })
}

fn statuses(home: &Home) -> String {
    let info = home.json("INFO ALL");
    [&info["manager"], &info["groups"][0], &info["groups"][1]]
        .map(|program| program["status"].as_str().unwrap())
        .join(" ")
}

#[test]
fn groups_outlive_a_killed_manager_and_the_next_adopts_them() {
    let pipeline = added(Home::new(), "AUTOSTART ER *\nAUTORESTART ER *, RETRIES 5, WAITSECONDS 0");
    pipeline.ok("STOP MANAGER!\nSTART MANAGER");
    assert_eq!(statuses(&pipeline), "RUNNING RUNNING RUNNING");
    let pids = || ["ext1", "rep1"].map(|group| pipeline.pid(group));
    let before = pids();
    pipeline.kill("mgr");
    pipeline.apply(&["INSERT INTO t VALUES (1)"]);
    assert_eq!(statuses(&pipeline), "STOPPED RUNNING RUNNING");
    pipeline.ok("START MANAGER");
    assert_eq!(pids(), before);
    assert_has(&pipeline.log(), &["Adopted EXTRACT EXT1"]);
    pipeline.kill("rep1");
    pipeline.apply(&["INSERT INTO t VALUES (2)"]);
    pipeline.assert_equal(&["t"]);
    assert_has(&pipeline.log(), &["REPLICAT REP1 was killed", "Restarting REPLICAT REP1, try 1 of 5"]);
    kill(pipeline.pid("rep1").unwrap(), Signal::USR1);
    eventually("the signal is named", || pipeline.log().contains("REPLICAT REP1 was ended by signal 10"));
}

#[test]
fn autorestart_gives_up_and_leaves_alone_what_was_stopped_or_killed() {
    let pipeline = added(Home::new(), "AUTORESTART ER *, RETRIES 2, WAITSECONDS 0");
    pipeline.write("dirprm/rep2.prm", pipeline.read("dirprm/rep1.prm").replace("rep1", "rep2"));
    pipeline.target.run("INSERT INTO t VALUES (1)");
    pipeline.source.run("INSERT INTO t VALUES (1)");
    pipeline.ok("START ER *");
    eventually("the manager gives up", || pipeline.log().contains("not restarted again after 2 tries"));
    assert_eq!(pipeline.log().matches("PROCESS ABENDING").count(), 3);

    // By the time a third group has been through its retries, the killed one would be back.
    pipeline.run(&[], "KILL ext1\nADD REPLICAT rep2, EXTTRAIL aa\nSTART rep2");
    eventually("the manager gives up again", || pipeline.log().matches("not restarted again").count() == 2);
    assert_eq!(statuses(&pipeline), "RUNNING ABENDED ABENDED");
    assert_has(&pipeline.ok("VIEW REPORT rep1"), &["REPLICAT rep1", "duplicate key"]);
    assert!(pipeline.root.join("dirrpt/REP1.1.rpt").exists());
}

#[test]
fn a_restart_that_stop_has_called_off_ends_as_stopped() {
    let pipeline = added(Home::new(), "");
    pipeline.ok("START ext1\nKILL ext1\nSTOP ext1");
    assert_eq!(statuses(&pipeline), "RUNNING ABENDED STOPPED");
    // What the manager has launched just before the STOP.
    assert_eq!(pipeline.run(&["extract", "PARAMFILE", "dirprm/ext1.prm", "--unattended"], "").status, 0);
    assert_eq!(statuses(&pipeline), "RUNNING STOPPED STOPPED");
    assert_eq!(pipeline.log().matches("EXTRACT EXT1 started").count(), 1);
}

#[test]
fn nothing_runs_twice() {
    let pipeline = added(Home::new(), "");
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| pipeline.ok("START ER *")))));
    assert_eq!(pipeline.log().matches("EXTRACT EXT1 started").count(), 1);
    assert_has(
        &pipeline.ok("START MANAGER\nSTART ext1"),
        &["MGR is already running.", "EXTRACT EXT1 is already running."],
    );
    for arguments in [&["mgr"][..], &["replicat", "PARAMFILE", "dirprm/rep1.prm"]] {
        let output = pipeline.run(arguments, "");
        assert_eq!(output.status, 1);
        assert_has(&output.text, &["is already running"]);
    }
    assert_eq!(statuses(&pipeline), "RUNNING RUNNING RUNNING");
}

#[test]
fn a_home_at_a_long_path_with_odd_characters_works() {
    let pipeline = added(Home::at(&format!("{0}/it's a \"home\" é/{0}", "x".repeat(200))), "AUTOSTART ER *");
    pipeline.ok("START ER *\nSTATS ER *");
    pipeline.apply(&["INSERT INTO t VALUES (1)"]);
    pipeline.assert_equal(&["t"]);
}

#[test]
fn sigterm_stops_a_group_or_a_whole_home_cleanly() {
    let pipeline = added(Home::new(), "AUTOSTART ER *\nAUTORESTART ER *, WAITSECONDS 0");
    pipeline.ok("STOP MANAGER!");
    let mut manager = pipeline.binary().arg("mgr").stdout(Stdio::null()).spawn().unwrap();
    eventually("all run", || statuses(&pipeline) == "RUNNING RUNNING RUNNING");
    kill(pipeline.pid("rep1").unwrap(), Signal::TERM);
    eventually("the replicat stops", || statuses(&pipeline) == "RUNNING RUNNING STOPPED");
    kill(manager.id() as i32, Signal::TERM);
    assert!(manager.wait().unwrap().success());
    assert_eq!(statuses(&pipeline), "STOPPED STOPPED STOPPED");
    assert!(!pipeline.log().contains("ERROR"));
}

#[test]
fn start_shows_why_something_did_not_start() {
    let pipeline = added(Home::new(), "");
    pipeline.edit("rep1", "MAP ", "MPA ");
    let said = pipeline.fails("START ER *");
    assert_has(
        &said,
        &[
            "EXTRACT EXT1 starting",
            "REPLICAT REP1 did not start",
            "rep1.prm:4:1",
            "MPA main.*",
            "did you mean MAP?",
        ],
    );
    assert_eq!(statuses(&pipeline), "RUNNING RUNNING ABENDED");
    pipeline.write("dirprm/rep1.prm", "REPLICAT rep1\nTARGETDB sqlite:absent.db\nMAP *, TARGET *;");
    assert_has(&pipeline.fails("START rep1"), &["cannot open the SQLite database", "absent.db"]);
    pipeline.write("dirprm/mgr.prm", "AUTORESTART ER *, RETRIES lots");
    assert_has(
        &pipeline.fails("STOP MANAGER!\nSTART MANAGER\nSTART rep1"),
        &["mgr.prm:1:27", "run START MANAGER"],
    );
}

#[test]
fn a_frozen_group_does_not_hang_info() {
    let pipeline = added(Home::new(), "");
    pipeline.ok("START ER *");
    kill(pipeline.pid("ext1").unwrap(), Signal::STOP);
    assert_eq!(statuses(&pipeline), "RUNNING RUNNING RUNNING");
}

#[test]
fn the_demo_ends_equal_with_nothing_left_running() {
    let home = Home::new();
    let folder = home.root.join("demo").display().to_string();
    let output = home.run(&["demo", &folder], "");
    assert_eq!(output.status, 0, "{}", output.text);
    assert_has(
        &output.text,
        &[
            "killed the replicat",
            "REPLICAT    RUNNING     REP1",
            "transfers: all 20000 rows are equal",
            &format!("--home {folder}"),
        ],
    );
    assert!(!home.run(&["--home", &folder, "info", "all"], "").text.contains("RUNNING"));
    assert_has(&home.read("demo/ggserr.log"), &["Restarting REPLICAT REP1"]);
    assert_has(&home.run(&["demo", &folder], "").text, &["is not empty"]);
}
