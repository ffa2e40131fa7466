//! A database of either engine, read through clients that share no code with the product.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use postgres::SimpleQueryMessage;
use rusqlite::types::ValueRef;

use super::Server;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Engine {
    Postgres,
    Sqlite,
}

#[derive(Clone)]
pub enum Db {
    Postgres(Arc<Server>, String),
    Sqlite(Arc<tempfile::TempDir>),
}

pub enum Session {
    Postgres(Box<postgres::Client>),
    Sqlite(rusqlite::Connection),
}

impl Db {
    pub fn new(engine: Engine) -> Self {
        match engine {
            Engine::Postgres => Self::on(&Server::start(""), "shop"),
            Engine::Sqlite => {
                let db = Self::Sqlite(Arc::new(tempfile::tempdir().unwrap()));
                db.run("VACUUM");
                db
            }
        }
    }

    pub fn on(server: &Arc<Server>, name: &str) -> Self {
        Self::Postgres(server.clone(), "postgres".into()).run(&format!("CREATE DATABASE {name}"));
        Self::Postgres(server.clone(), name.into())
    }

    /// A source and a target, on one server if both are PostgreSQL.
    pub fn pair(source: Engine, target: Engine) -> (Self, Self) {
        match (Self::new(source), target) {
            (Self::Postgres(server, name), Engine::Postgres) => {
                (Self::Postgres(server.clone(), name), Self::on(&server, "copy"))
            }
            (source, target) => (source, Self::new(target)),
        }
    }

    pub fn server(&self) -> &Arc<Server> {
        let Self::Postgres(server, _) = self else { panic!("not a server") };
        server
    }

    pub fn file(&self) -> PathBuf {
        let Self::Sqlite(folder) = self else { panic!("not a file") };
        folder.path().join("data.db")
    }

    pub fn is_sqlite(&self) -> bool {
        matches!(self, Self::Sqlite(_))
    }

    pub fn url(&self) -> String {
        match self {
            Self::Postgres(server, name) => server.url("postgres", name),
            Self::Sqlite(_) => format!("sqlite:{}", self.file().display()),
        }
    }

    pub fn schema(&self) -> &'static str {
        if self.is_sqlite() { "main" } else { "public" }
    }

    pub fn try_session(&self) -> Result<Session, String> {
        if !self.is_sqlite() {
            let url = self.url()
                + "?options=-cDateStyle%3DISO%20-cIntervalStyle%3Dpostgres%20-cextra_float_digits%3D3%20-cbytea_output%3Dhex%20-cTimeZone%3DUTC";
            return postgres::Client::connect(&url, postgres::NoTls)
                .map(|client| Session::Postgres(Box::new(client)))
                .map_err(|error| format!("{error:?}"));
        }
        let connection = rusqlite::Connection::open(self.file()).unwrap();
        connection.busy_timeout(Duration::from_secs(60)).unwrap();
        connection.execute_batch("PRAGMA synchronous = OFF").map_err(|error| error.to_string())?;
        Ok(Session::Sqlite(connection))
    }

    pub fn session(&self) -> Session {
        self.try_session().unwrap()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.session().run(sql);
    }

    /// Runs each statement as a transaction of its own.
    #[track_caller]
    pub fn run_each(&self, statements: &[&str]) {
        let mut session = self.session();
        statements.iter().for_each(|sql| session.run(sql));
    }

    #[track_caller]
    pub fn rows(&self, sql: &str) -> Vec<String> {
        self.session().try_rows(sql).unwrap()
    }

    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.rows(sql).concat()
    }

    #[track_caller]
    pub fn table(&self, name: &str) -> Vec<String> {
        let mut rows = self.rows(&format!("SELECT * FROM {name}"));
        rows.sort();
        rows
    }
}

impl Session {
    pub fn try_run(&mut self, sql: &str) -> Result<(), String> {
        match self {
            Self::Postgres(client) => client.batch_execute(sql).map_err(|error| format!("{error:?}")),
            Self::Sqlite(connection) => connection.execute_batch(sql).map_err(|error| error.to_string()),
        }
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) {
        self.try_run(sql).unwrap_or_else(|error| panic!("{sql}: {error}"));
    }

    /// Each row as its values with `|` between them.
    pub fn try_rows(&mut self, sql: &str) -> Result<Vec<String>, String> {
        match self {
            Self::Postgres(client) => {
                let messages = client.simple_query(sql).map_err(|error| format!("{error:?}"))?;
                let rows = messages.iter().filter_map(|message| {
                    if let SimpleQueryMessage::Row(row) = message { Some(row) } else { None }
                });
                Ok(rows
                    .map(|row| {
                        (0..row.len())
                            .map(|column| row.get(column).unwrap_or("NULL"))
                            .collect::<Vec<_>>()
                            .join("|")
                    })
                    .collect())
            }
            Self::Sqlite(connection) => {
                let text = |value: ValueRef<'_>| match value {
                    ValueRef::Null => "NULL".to_owned(),
                    ValueRef::Integer(number) => number.to_string(),
                    ValueRef::Real(number) => format!("{number:?}"),
                    ValueRef::Text(text) => {
                        String::from_utf8(text.to_vec()).unwrap_or_else(|_| text.escape_ascii().to_string())
                    }
                    ValueRef::Blob(blob) => format!("\\x{}", hex::encode(blob)),
                };
                let read = || {
                    let mut query = connection.prepare(sql)?;
                    let columns = query.column_count();
                    query
                        .query_map([], |row| {
                            Ok((0..columns)
                                .map(|column| text(row.get_ref_unwrap(column)))
                                .collect::<Vec<_>>()
                                .join("|"))
                        })?
                        .collect::<rusqlite::Result<_>>()
                };
                read().map_err(|error| error.to_string())
            }
        }
    }
}
