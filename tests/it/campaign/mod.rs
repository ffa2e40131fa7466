//! Seeded rounds of faults on random topologies. Nothing here shares code with the product: the databases are read by
//! their own clients.
//!
//! A seed fixes a round's set-up, and the order of its faults and its work. Where each fault strikes is up to timing.

mod faults;
mod power;
mod work;
mod world;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crate::crashes::Finish;
use crate::support::Engine::Sqlite;
use faults::Fault;
use world::{SMALL_BATCHES, Shape, Topology, World};

const FAULTS_IN_ROUND: u64 = 25;

/// Why a round has failed.
type Verdict<T = ()> = Result<T, String>;

/// Returns the faults that have struck.
fn round(shape: Shape, seed: u64, menu: &[Fault], count: u64, broken: Option<u8>) -> Verdict<Vec<Fault>> {
    let (world, mut random) = (World::new(shape), fastrand::Rng::with_seed(seed));
    broken.into_iter().for_each(|invariant| world.sites[0].order(&format!("break-{invariant}"), ""));
    let (is_done, mut struck) = (AtomicBool::new(false), Vec::new());
    std::thread::scope(|scope| {
        let (_finish, world, is_done) = (Finish(&is_done), &world, &is_done);
        // Row by row, as a batch with a failure goes too, apply would never catch up with larger ones.
        let most_rows = if shape.apply == "NOBATCHSQL" || shape.response.is_some() { 600 } else { 12_000 };
        scope.spawn(move || work::write_ledger(world, seed, most_rows, is_done));
        scope.spawn(move || work::write_transfers(world, seed, is_done));
        world
            .targets
            .iter()
            .for_each(|target| drop(scope.spawn(move || work::watch(target, &world.torn, is_done))));
        world.await_recovery()?;
        while (struck.len() as u64) < count {
            let fault = menu[random.usize(..menu.len())];
            if fault.strike(world, &mut random.fork())? {
                struck.push(fault);
            }
            // Otherwise the next one meets the recovery from this.
            if random.u8(..3) > 0 {
                world.await_recovery()?;
            }
        }
        world.await_recovery()
    })
    .and_then(|()| world.await_equality())
    .and_then(|()| if shape.has_files { world.await_files() } else { Ok(()) })
    .and_then(|()| world.check_failures())
    .map_err(|why| format!("{why}\nafter {struck:?}\n{}", world.recent_log()))?;
    Ok(struck)
}

/// Takes seeds from `first` on, a round for each, until so many faults have struck.
fn campaign(faults: u64, first: u64, threads: usize) {
    let (next, tally, failures) = (AtomicU64::new(0), Mutex::new(BTreeMap::new()), Mutex::new(Vec::new()));
    let play = || {
        loop {
            let number = next.fetch_add(1, SeqCst);
            let Some(left @ 1..) = faults.checked_sub(number * FAULTS_IN_ROUND) else { return };
            let (seed, count) = (first + number, left.min(FAULTS_IN_ROUND));
            let shape = Shape::of(seed);
            let outcome = std::panic::catch_unwind(|| round(shape, seed, &Fault::ALL, count, None));
            match outcome.unwrap_or_else(|_| Err("a step of the test has failed, as is told above".into())) {
                Ok(struck) => {
                    println!("seed {seed}: {count} faults did no harm to {shape:?}");
                    struck
                        .into_iter()
                        .for_each(|fault| *tally.lock().unwrap().entry(fault).or_insert(0) += 1);
                }
                Err(why) => {
                    println!("seed {seed} FAILED on {shape:?}: {why}");
                    failures.lock().unwrap().push(format!("tests/run --campaign {count} {seed}"));
                }
            }
        }
    };
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(play))));
    let (tally, failures) = (tally.into_inner().unwrap(), failures.into_inner().unwrap());
    println!("{} faults did no harm: {tally:?}", tally.values().sum::<u64>());
    println!("at the points {:?}", faults::STRUCK_AT.lock().unwrap());
    assert!(failures.is_empty(), "these rounds have failed:\n{}", failures.join("\n"));
}

with_server! {
    fn nothing_is_lost_repeated_or_torn() {
        let number = |name: &str| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
        match number("REDOTRAIL_TEST_FAULTS").zip(number("REDOTRAIL_TEST_SEED")) {
            Some((faults, seed)) => campaign(faults, seed, std::thread::available_parallelism().unwrap().get() + 1),
            None => campaign(FAULTS_IN_ROUND + 10, 1, 1),
        }
    }

    fn a_crash_around_the_commit_of_a_batch_that_was_sent_ahead_does_no_harm() {
        let shape = Shape { apply: SMALL_BATCHES, ..Shape::PLAIN };
        round(shape, 1, &[Fault::CrashAtCommit], 4, None).unwrap();
    }
}

/// The campaign must find that the product breaks this invariant, by one of these symptoms.
fn assert_found(invariant: u8, fault: Fault, symptoms: &[&str]) {
    let shape = Shape { source: Sqlite, target: Sqlite, topology: Topology::Direct, ..Shape::PLAIN };
    let why =
        round(shape, 1, &[fault], 2 * FAULTS_IN_ROUND, Some(invariant)).expect_err("nothing was noticed");
    let first = why.lines().next().unwrap();
    assert!(symptoms.iter().any(|symptom| first.contains(symptom)), "{why}");
}

/// A change that is lost or repeated either shows in the target, or stops a later one.
const WRONG_ROWS: [&str; 2] = ["a reader saw", "conflict ("];

#[test]
fn it_finds_an_acknowledgement_without_a_sync() {
    assert_found(1, Fault::PowerCut, &["is damaged", "is missing"]);
}

#[test]
fn it_finds_a_checkpoint_that_commits_apart_from_its_rows() {
    assert_found(2, Fault::CrashAtCommit, &WRONG_ROWS);
}

#[test]
fn it_finds_a_transaction_that_commits_in_parts() {
    assert_found(3, Fault::Absence, &["a reader saw"]);
}

#[test]
fn it_finds_a_purge_that_ignores_a_reader() {
    assert_found(4, Fault::Absence, &["is missing"]);
}

#[test]
fn it_finds_a_reader_that_skips_damage() {
    assert_found(5, Fault::Rot, &[WRONG_ROWS[0], WRONG_ROWS[1], "has passed the damage"]);
}
