//! A configuration made by `redotrail replicate`: the groups EMAIN and RMAIN.

use std::ops::Deref;

use super::{Db, Engine, Home};

pub struct Copy {
    /// First, so that the processes end before their databases do.
    home: Home,
    pub source: Db,
    pub target: Db,
    pub urls: [String; 2],
}

impl Deref for Copy {
    type Target = Home;
    fn deref(&self) -> &Home {
        &self.home
    }
}

impl Copy {
    /// Not replicated yet.
    pub fn between(source: Db, target: Db) -> Self {
        Self { home: Home::new(), urls: [source.url(), target.url()], source, target }
    }

    #[track_caller]
    pub fn of(source: Engine, target: Engine, schema: &str) -> Self {
        let (source, target) = Db::pair(source, target);
        source.run(schema);
        let copy = Self::between(source, target);
        copy.replicate(&[]);
        copy
    }

    /// As on a managed service: `app` owns the schema, and `mover`, who replicates, is no superuser.
    pub fn managed(schema: &str) -> Self {
        let mut copy = Self::between(Db::new(Engine::Postgres), Db::new(Engine::Postgres));
        for db in [&copy.source, &copy.target] {
            db.run(
                "CREATE ROLE app LOGIN; CREATE ROLE mover LOGIN REPLICATION IN ROLE app; GRANT ALL ON DATABASE shop TO app; \
                 GRANT ALL ON SCHEMA public TO app",
            );
        }
        copy.source.run(&format!("SET ROLE app; {schema}"));
        copy.urls = [&copy.source, &copy.target].map(|db| db.server().url("mover", "shop"));
        copy
    }

    pub fn arguments<'a>(&'a self, options: &[&'a str]) -> Vec<&'a str> {
        [&["replicate", &self.urls[0], &self.urls[1]], options].concat()
    }

    #[track_caller]
    pub fn replicate(&self, options: &[&str]) -> String {
        let output = self.run(&self.arguments(options), "");
        assert_eq!(output.status, 0, "{}", output.text);
        output.text
    }

    #[track_caller]
    pub fn refused(&self, options: &[&str]) -> String {
        let output = self.run(&self.arguments(options), "");
        assert_eq!(output.status, 1, "{}", output.text);
        output.text
    }

    /// Fails at the first abend, which AUTORESTART would otherwise repeat for a while.
    #[track_caller]
    pub fn sync(&self) {
        let failures = || self.log().matches("RDT-00300").count();
        let before = failures();
        super::eventually("the copy is current", || {
            let output = self.run(&["WAIT rmain, TIMEOUT 3"], "");
            assert_eq!(failures(), before, "{}", output.text);
            assert!(output.status == 0 || output.text.contains("timed out"), "{}", output.text);
            output.status == 0
        });
    }

    /// Runs each statement on the source as a transaction, and waits until all are applied.
    #[track_caller]
    pub fn apply(&self, statements: &[&str]) {
        self.source.run_each(statements);
        self.sync();
    }

    /// Edits a parameter file, and restarts its group.
    pub fn edit(&self, group: &str, from: &str, to: &str) {
        let path = format!("dirprm/{group}.prm");
        assert!(self.read(&path).contains(from));
        self.ok(&format!("STOP {group}"));
        self.write(&path, self.read(&path).replace(from, to));
        self.ok(&format!("START {group}"));
    }

    /// The tables, their columns and their rows, and between equal engines all else of the schema.
    #[track_caller]
    pub fn assert_same(&self) {
        self.sync();
        if self.source.engine() == self.target.engine() {
            assert_lines(&self.source.dump(), &self.target.dump(), "the schema");
        }
        let tables = self.source.tables();
        assert_lines(&tables, &self.target.tables(), "the tables");
        for table in tables {
            let columns = self.source.columns(&table);
            assert_lines(&columns, &self.target.columns(&table), &table);
            let rows = |db: &Db| db.table(&format!("(SELECT {} FROM {table}) t", columns.join(", ")));
            assert_lines(&rows(&self.source), &rows(&self.target), &table);
        }
    }
}

#[track_caller]
fn assert_lines(source: &[String], target: &[String], what: &str) {
    let only = |these: &[String], those: &[String]| {
        let those: std::collections::HashSet<&String> = those.iter().collect();
        these.iter().filter(|line| !those.contains(line)).take(12).cloned().collect::<Vec<_>>().join("\n")
    };
    assert!(
        source == target,
        "{what} differs. Only on the source:\n{}\nOnly on the target:\n{}",
        only(source, target),
        only(target, source)
    );
}

impl Db {
    /// Quoted, and qualified unless they are in the default schema. No partitions.
    pub fn tables(&self) -> Vec<String> {
        let mut tables = self.rows(match self {
            Self::Mysql(..) => {
                "SELECT '\"' || table_name || '\"' FROM information_schema.tables WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE' \
                 AND table_name NOT LIKE 'redotrail_%'"
            }
            Self::Sqlite(_) => "SELECT '\"' || name || '\"' FROM sqlite_master WHERE type = 'table' AND name NOT GLOB 'redotrail_*' AND name NOT GLOB 'sqlite_*'",
            Self::Postgres(..) => {
                "SELECT concat(nullif(relnamespace::regnamespace::text, 'public') || '.', '\"', relname, '\"') FROM pg_class \
                 WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND NOT relispartition AND oid >= 16384 AND relnamespace::regnamespace::text <> 'redotrail'"
            }
        });
        tables.sort();
        tables
    }

    pub fn columns(&self, table: &str) -> Vec<String> {
        self.rows(&match self {
            Self::Mysql(..) => format!(
                "SELECT '\"' || column_name || '\"' FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = '{}' \
                 ORDER BY BINARY column_name",
                table.trim_matches('"')
            ),
            Self::Sqlite(_) => format!("SELECT '\"' || name || '\"' FROM pragma_table_xinfo('{}') ORDER BY name", table.trim_matches('"')),
            Self::Postgres(..) => format!("SELECT '\"' || attname || '\"' FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attname"),
        })
    }

    /// The statements of the schema, without those that capture adds to a source.
    pub fn dump(&self) -> Vec<String> {
        let mut statements = self.whole_dump();
        statements.retain(|statement| {
            !statement.contains("redotrail")
                && !statement.contains("PUBLICATION")
                && !statement.contains("REPLICA IDENTITY")
                && !statement.contains("EVENT TRIGGER")
        });
        statements
    }

    /// A line for each column, index and constraint, with its table's name. Columns have their places.
    fn mysql_dump(&self) -> Vec<String> {
        let (mut session, mut lines) = (self.session(), Vec::new());
        session.run("SET sql_mode = ''");
        for table in session.try_rows("SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE'").unwrap() {
            let statement = session.try_rows(&format!("SHOW CREATE TABLE `{table}`")).unwrap().concat();
            for (place, line) in statement.lines().map(|line| line.trim().trim_end_matches(',')).enumerate().skip(1) {
                let words: Vec<&str> = line.split(' ').filter(|word| !word.starts_with("AUTO_INCREMENT=")).collect();
                let kind = if line.starts_with('`') { place.to_string() } else if line.contains("KEY `") { "INDEX".into() } else { String::new() };
                // MySQL says this of a column only if its definition did.
                let line = words.join(" ").replace(" CHARACTER SET utf8mb4", "").replace(" COLLATE utf8mb4_0900_ai_ci", "");
                lines.push(format!("{table}: {kind} {line}"));
            }
        }
        lines.sort();
        lines
    }

    pub fn drop_index(&self, name: &str, table: &str) -> String {
        if self.engine().is_like_mysql() {
            format!("DROP INDEX {name} ON {table}")
        } else {
            format!("DROP INDEX {name}")
        }
    }

    pub fn whole_dump(&self) -> Vec<String> {
        if self.engine().is_like_mysql() {
            return self.mysql_dump();
        }
        let Self::Postgres(server, name) = self else {
            let plain = |sql: &String| sql.replace(['"', ' ', '\n'], "");
            return self.rows("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL AND name NOT GLOB 'sqlite_*' ORDER BY name").iter().map(plain).collect();
        };
        let output = server.program("pg_dump").args(["--schema-only", name]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // The names of PostgreSQL 18's NOT NULL constraints are not copied.
        let text = String::from_utf8(output.stdout).unwrap();
        let mut words: Vec<&str> = text.split(' ').collect();
        while let Some(at) = words
            .windows(4)
            .position(|run| run[0] == "CONSTRAINT" && run[2] == "NOT" && run[3].starts_with("NULL"))
        {
            words.drain(at..at + 2);
        }
        let text = words.join(" ");
        let lines: Vec<&str> =
            text.lines().filter(|line| !line.starts_with("--") && !line.starts_with('\\')).collect();
        lines
            .join("\n")
            .split(";\n\n")
            .map(|statement| statement.trim().to_owned())
            .filter(|statement| !statement.is_empty())
            .collect()
    }
}
