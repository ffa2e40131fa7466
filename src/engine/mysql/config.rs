//! Completes an address from defaults.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::engine::Database;
use crate::engine::wire::{Tls, connect_timeout};

const DEFAULT_PORT: u16 = 3306;
const OPTIONS: [&str; 6] = ["sslmode", "sslrootcert", "sslcert", "sslkey", "connect_timeout", "socket"];

pub struct Config {
    pub host: String,
    pub port: u16,
    pub socket: Option<PathBuf>,
    pub user: String,
    pub password: String,
    pub database: String,
    pub tls: Tls,
    pub connect_timeout: Duration,
}

impl Config {
    pub fn of(database: &Database) -> Result<Self> {
        let address = &database.address;
        if let Some(unknown) = address.options.keys().find(|key| !OPTIONS.contains(&key.as_str())) {
            bail!("the URL option {unknown} is not supported; these are: {}", OPTIONS.join(", "));
        }
        let option = |name: &str| address.options.get(name).cloned();
        let file = |name: &str| option(name).map(|path| database.home.path(path));
        let user = address.user.clone().or_else(|| address.variable("USER"));
        let trusts_system = option("sslrootcert").as_deref() == Some("system");
        Ok(Self {
            host: address.host.clone().unwrap_or("localhost".into()),
            port: address.port.unwrap_or(DEFAULT_PORT),
            socket: file("socket"),
            user: user.context("no database user is named; put one in the URL, or add USERID")?,
            password: address.password.clone().or_else(|| address.variable("MYSQL_PWD")).unwrap_or_default(),
            database: address
                .database
                .clone()
                .context("no database is named; write mysql://user@host/database")?,
            tls: Tls::new(
                option("sslmode"),
                trusts_system,
                file("sslrootcert"),
                file("sslcert").zip(file("sslkey")),
            )?,
            connect_timeout: connect_timeout(option("connect_timeout"))?,
        })
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.socket {
            Some(socket) => write!(f, "mysql://{}@/{} at {}", self.user, self.database, socket.display()),
            None => write!(f, "mysql://{}@{}:{}/{}", self.user, self.host, self.port, self.database),
        }
    }
}
