//! Drains backlogs of sysbench's write load from MariaDB: to MariaDB by its own replication and by
//! redotrail, and to PostgreSQL by redotrail, in turns.
//!
//! Run it with `tests/run --bench mariadb [TRANSACTIONS]`. All contenders read the same log. The clock
//! runs from the command that starts replication until the backlog's last row is visible on the target.

mod figures;
#[path = "../it/support/mod.rs"]
#[expect(unused, reason = "the tests use the rest")]
mod support;

use std::time::{Duration, Instant};

use support::{Copy, Db, Engine, Mysqld, Server, eventually, sysbench};

const ROUNDS: usize = 5;
const DEFAULT_TRANSACTIONS: u32 = 50_000;
/// Two updates, a delete and an insert.
const CHANGES_PER_TRANSACTION: u32 = 4;
const ROWS: u32 = 500_000;
const OPTIONS: &str = "--skip-debug-no-sync --innodb-flush-method=O_DIRECT --innodb-doublewrite=1 --innodb-buffer-pool-size=1G --innodb-log-file-size=1G";
const SETTINGS: &str =
    "fsync = on\nshared_buffers = 1GB\nmax_wal_size = 8GB\ncheckpoint_timeout = 1h\nautovacuum = off";

struct Contender {
    name: &'static str,
    target: Db,
    /// Is told to START or to STOP.
    switch: Box<dyn Fn(&str)>,
    rates: Vec<f64>,
}

fn replica(name: &'static str, source: &Db, options: &str) -> Contender {
    let server = Mysqld::start(Engine::Mariadb, &format!("{OPTIONS} --skip-log-bin {options}"));
    let (admin, port) = (Db::Mysql(server.clone(), String::new()), source.mysqld().port);
    admin.run(&format!("CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {port}, MASTER_USER = 'root', MASTER_USE_GTID = slave_pos"));
    let switch = Box::new(move |verb: &str| admin.run(&format!("{verb} REPLICA")));
    switch("START");
    let target = Db::Mysql(server, "shop".into());
    eventually("the replica has the tables", || {
        target.try_session().is_ok_and(|mut session| session.try_rows("SELECT * FROM rounds").is_ok())
    });
    switch("STOP");
    Contender { name, target, switch, rates: Vec::new() }
}

fn redotrail(name: &'static str, source: &Db, target: Db) -> Contender {
    let copy = Copy::between(source.clone(), target.clone());
    copy.replicate(&[]);
    let switch = Box::new(move |verb: &str| drop(copy.ok(&format!("{verb} ER *"))));
    switch("STOP");
    Contender { name, target, switch, rates: Vec::new() }
}

fn main() {
    let transactions =
        std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(DEFAULT_TRANSACTIONS);
    let changes = transactions * CHANGES_PER_TRANSACTION;
    println!("sysbench's write load on {ROWS} rows: {ROUNDS} backlogs of {changes} changes each");
    let source = Db::on_mysqld(
        &Mysqld::start(Engine::Mariadb, &format!("{OPTIONS} --innodb-flush-log-at-trx-commit=0")),
        "shop",
    );
    sysbench::prepare(&source, ROWS);
    source.run("CREATE TABLE rounds (n int PRIMARY KEY)");
    let mariadb =
        Db::on_mysqld(&Mysqld::start(Engine::Mariadb, &format!("{OPTIONS} --skip-log-bin")), "shop");
    let mut contenders = [
        replica("its own replica", &source, ""),
        replica(
            "its own replica, tuned",
            &source,
            "--slave-parallel-threads=4 --innodb-flush-log-at-trx-commit=0",
        ),
        redotrail("redotrail to MariaDB", &source, mariadb),
        redotrail("redotrail to PostgreSQL", &source, Db::on(&Server::start(SETTINGS), "shop")),
    ];
    for round in 0..ROUNDS {
        let mut writer = sysbench::Writer::new(&source, ROWS, round as u64);
        (0..transactions).for_each(|_| writer.transact());
        source.run(&format!("INSERT INTO rounds VALUES ({round})"));
        let expected = source.table("sbtest");
        for turn in 0..contenders.len() {
            let Contender { name, target, switch, rates } = &mut contenders[(round + turn) % 4];
            let (mut watcher, started) = (target.session(), Instant::now());
            switch("START");
            while watcher.try_rows(&format!("SELECT 1 FROM rounds WHERE n = {round}")).unwrap().is_empty() {
                assert!(started.elapsed() < Duration::from_secs(600), "{name} is stuck");
                std::thread::sleep(Duration::from_millis(5));
            }
            rates.push(f64::from(changes) / started.elapsed().as_secs_f64());
            switch("STOP");
            assert!(target.table("sbtest") == expected, "{name}: the copy differs");
        }
    }
    let [usual, tuned, ours, _] =
        contenders.each_mut().map(|contender| figures::report_rates(contender.name, &mut contender.rates));
    println!(
        "to MariaDB, redotrail is {:.2} times as fast as the replica and {:.2} times as fast as the tuned one; all copies were equal",
        ours / usual,
        ours / tuned
    );
}
