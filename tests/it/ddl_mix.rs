//! A seeded random mix of schema changes and row changes, with kills.

use fastrand::Rng;

use crate::support::*;

/// `REDOTRAIL_TEST_SEED` tries another.
const SEED: u64 = 1;
const STEPS: u32 = 160;

/// Names come from small sets, so that they are used again. The source refuses many of these.
fn statement(random: &mut Rng, source: &Db, step: u32) -> String {
    let mut pick = |prefix: &str, count: u32| format!("{prefix}{}", random.u32(..count));
    let [t, other, c, d, i] = [pick("t", 4), pick("t", 4), pick("c", 4), pick("c", 4), pick("i", 4)];
    let n = random.u32(..50);
    let mut choices = vec![
        format!("CREATE TABLE {t} (id integer PRIMARY KEY, c0 integer, c1 integer DEFAULT {n})"),
        format!("CREATE TABLE {t} (id integer PRIMARY KEY, c0 integer); INSERT INTO {t} VALUES ({step}, 1)"),
        format!("ALTER TABLE {t} ADD {c} integer"),
        format!("ALTER TABLE {t} ADD {c} integer NOT NULL DEFAULT {n}"),
        format!("ALTER TABLE {t} RENAME {c} TO {d}"),
        format!("ALTER TABLE {t} RENAME TO {other}"),
        format!("CREATE INDEX {i} ON {t} ({c})"),
        format!("CREATE UNIQUE INDEX {i} ON {t} ({c})"),
        source.drop_index(&i, &t),
        format!("DELETE FROM {t} WHERE id % 7 = {}", n % 7),
    ];
    choices.extend((n < 20).then(|| format!("DROP TABLE {t}")));
    for _ in 0..4 {
        choices.push(format!("INSERT INTO {t} (id, {c}) VALUES ({step}, {n}), ({}, {step})", step + 10_000));
        choices.push(format!("UPDATE {t} SET {c} = {n} + id WHERE id % 2 = {}", n % 2));
    }
    match source.engine() {
        Engine::Mariadb | Engine::Mysql => choices.extend([
            format!("ALTER TABLE {t} DROP {c}"),
            format!("ALTER TABLE {t} ADD {c} integer DEFAULT {n} {}", ["FIRST", "AFTER id"][n as usize % 2]),
            format!("ALTER TABLE {t} MODIFY {c} {}", ["bigint", "integer NOT NULL", "smallint DEFAULT 3 FIRST"][n as usize % 3]),
            format!("ALTER TABLE {t} CHANGE {c} {d} integer, CHANGE {d} {c} bigint"),
            format!("ALTER TABLE {t} DROP {c}, ADD {c} integer DEFAULT {n}, ADD KEY ({d}, id)"),
            format!("ALTER TABLE {t} ALTER {c} SET DEFAULT {n}"),
            format!("ALTER TABLE {t} ADD CONSTRAINT k{} CHECK ({c} >= {})", n % 2, n % 3),
            format!("ALTER TABLE {t} ADD CONSTRAINT k{} FOREIGN KEY ({c}) REFERENCES {other} (id) ON DELETE CASCADE", n % 2),
            format!("ALTER TABLE {t} DROP CONSTRAINT k{}", n % 2),
            format!("ALTER TABLE {t} RENAME INDEX {i} TO i{}", n % 4),
            format!("RENAME TABLE {t} TO aside, {other} TO {t}, aside TO {other}"),
            format!("CREATE TABLE {t} LIKE {other}"),
            format!("TRUNCATE {t}"),
        ]),
        Engine::Sqlite => choices.push(format!(
            "CREATE TABLE rebuilt (id integer PRIMARY KEY, {c} integer, c9 text); INSERT INTO rebuilt SELECT id, id + {n}, 'r' FROM {t}; DROP TABLE {t}; ALTER TABLE rebuilt RENAME TO {t}"
        )),
        Engine::Postgres => choices.extend([
            format!("ALTER TABLE {t} DROP {c}"),
            format!("ALTER TABLE {t} ADD {c} integer DEFAULT (random() * 99)::int"),
            format!("ALTER TABLE {t} ALTER {c} TYPE {} USING {c} + {n}", ["bigint", "integer"][n as usize % 2]),
            format!("ALTER TABLE {t} ALTER {c} {} NOT NULL", ["SET", "DROP"][n as usize % 2]),
            format!("ALTER TABLE {t} ALTER {c} SET DEFAULT {n}"),
            format!("ALTER TABLE {t} ADD CONSTRAINT k{} CHECK ({c} >= {})", n % 2, n % 3),
            format!("ALTER TABLE {t} ADD CONSTRAINT k{} FOREIGN KEY ({c}) REFERENCES {other}", n % 2),
            format!("ALTER TABLE {t} DROP CONSTRAINT k{}", n % 2),
            format!("ALTER INDEX {i} RENAME TO i{}", n % 4),
            format!("TRUNCATE {t}"),
        ]),
    }
    choices.swap_remove(random.usize(..choices.len()))
}

fn mix(copy: &Copy, prelude: &str) {
    let seed = std::env::var("REDOTRAIL_TEST_SEED").map_or(SEED, |seed| seed.parse().unwrap());
    let (mut random, mut session, mut done) = (Rng::with_seed(seed), copy.source.session(), 0);
    session.run(prelude);
    let begin = if copy.source.is_sqlite() { "BEGIN IMMEDIATE" } else { "BEGIN" };
    for step in 1.. {
        let statements: Vec<String> = (0..random.u32(1..=3))
            .map(|part| statement(&mut random, &copy.source, 3 * step + part))
            .collect();
        if session.try_run(&format!("{begin}; {}; COMMIT", statements.join("; "))).is_err() {
            session.run("ROLLBACK");
            continue;
        }
        eprintln!("{};", statements.join("; "));
        done += 1;
        match random.u32(..40) {
            _ if done == STEPS => break,
            0..=3 => {
                let group = ["emain", "rmain"][random.usize(..2)];
                copy.kill(group);
                copy.run(&[&format!("START {group}")], "");
            }
            4 => copy.assert_same(),
            5..=7 => copy.sync(),
            _ => {}
        }
    }
    copy.assert_same();
    assert_eq!(copy.log().lines().find(|line| line.contains("RDT-00300")), None, "seed {seed}");
}

fn a_random_mix_with_kills_ends_with_equal_schema_and_rows(source: Engine, target: Engine) {
    mix(&Copy::of(source, target, "CREATE TABLE t0 (id integer PRIMARY KEY, c0 integer)"), "");
}

on_every_pair!(a_random_mix_with_kills_ends_with_equal_schema_and_rows);

with_server! {
    fn so_it_does_without_a_superuser() {
        let copy = Copy::managed("CREATE TABLE t0 (id integer PRIMARY KEY, c0 integer)");
        copy.replicate(&[]);
        mix(&copy, "SET ROLE app");
    }
}
