//! Opens a session: TLS, authentication, and the settings that fix how values are spelled.

use anyhow::{Context, Result, bail, ensure};
use bytes::BufMut;
use mysql_common::auth::plugins::{self, AuthProc, ChallengeResponsePlugin};
use mysql_common::packets::AuthPlugin;

use super::config::Config;
use super::connection::{Connection, END, ERROR, OK, has_any_code, server_error};
use super::fields::{Fields, text};
use super::quote;
use crate::engine::wire::{Channel, SslMode, Transport, lost};
use crate::engine::{Database, Fault, FaultKind};

/// The first with compressed transactions and lists of rows, and the first with named columns in its log.
const OLDEST_MYSQL: u32 = 80_020;
const OLDEST_MARIADB: u32 = 100_500;
const FOREIGN: &str = "what answered does not speak MySQL's protocol";

const TLS: u32 = 1 << 11;
/// Long passwords, found rows, long flags, a database, protocol 4.1, transactions, 4.1 authentication,
/// many statements, many results, plugins, and long answers to them.
const CAPABILITIES: u32 =
    1 | 1 << 1 | 1 << 2 | 1 << 3 | 1 << 9 | 1 << 13 | 1 << 15 | 1 << 16 | 1 << 17 | 1 << 19 | 1 << 21;
const UTF8MB4: u8 = 45;
const MORE_DATA: u8 = 1;
const SCRAMBLE_BYTES: usize = 20;

/// Any value that a source can hold is stored as it is, or refused.
pub const EXACT_MODE: &str =
    "'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION'";
const SETTINGS: &str = "NAMES utf8mb4 COLLATE utf8mb4_bin, time_zone = '+00:00', autocommit = 1, completion_type = 0, \
    sql_quote_show_create = 1, sql_safe_updates = 0, sql_auto_is_null = 0, sql_big_selects = 1, \
    sql_select_limit = 18446744073709551615, sql_notes = 1, unique_checks = 1, wait_timeout = 2147483, net_write_timeout = 86400, \
    lock_wait_timeout = 60";

struct Secrets<'a> {
    config: &'a Config,
    is_encrypted: bool,
    scramble: Vec<u8>,
}

impl plugins::Context for &Secrets<'_> {
    fn pass(&self) -> &[u8] {
        self.config.password.as_bytes()
    }

    fn is_ipc_transport(&self) -> bool {
        self.config.socket.is_some()
    }

    fn is_tls_transport(&self) -> bool {
        self.is_encrypted
    }

    fn scramble(&self) -> &[u8] {
        &self.scramble
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

pub fn open(database: &Database) -> Result<Connection> {
    let config = Config::of(database)?;
    let prefers_tls = config.tls.mode >= SslMode::Prefer;
    let opened = match start(database, &config, prefers_tls) {
        Err(first)
            if config.tls.mode == SslMode::Prefer && first.to_string().starts_with("TLS failed")
                || config.tls.mode == SslMode::Allow && has_any_code(&first, &[1045, 3159]) =>
        {
            start(database, &config, !prefers_tls).map_err(|_| first)
        }
        opened => opened,
    };
    opened.map_err(|error| match Fault::kind_of(&error) {
        // Callers would take this for a missing table.
        Some(FaultKind::Absent) => {
            let name = quote(&config.database);
            Fault::error(FaultKind::Refused, format!("cannot connect to {config}: {error}; if the name is right, run CREATE DATABASE {name} first"))
        }
        _ => error.context(format!("cannot connect to {config}")),
    })
}

/// What the server says first.
struct Greeting {
    capabilities: u32,
    scramble: Vec<u8>,
    plugin: Vec<u8>,
}

fn greeting(transport: &mut Transport) -> Result<Greeting> {
    let mut header = [0; 4];
    transport.socket.read_exact(&mut header).map_err(lost)?;
    ensure!(header[2..] == [0, 0], FOREIGN);
    let mut packet = vec![0; u16::from_le_bytes([header[0], header[1]]).into()];
    transport.socket.read_exact(&mut packet).map_err(lost)?;
    let mut fields = Fields(&packet);
    match fields.byte()? {
        ERROR => return Err(server_error(&packet)),
        protocol => ensure!(protocol == 10, FOREIGN),
    }
    let (_version, _session, first) = (fields.terminated(), fields.bytes(4)?, fields.bytes(9)?);
    let (low, _coding_and_status, high) = (fields.number(2)?, fields.bytes(3)?, fields.number(2)?);
    let (length, _reserved) = (usize::from(fields.byte()?), fields.bytes(10)?);
    let rest = fields.bytes(length.saturating_sub(8).max(13))?;
    Ok(Greeting {
        capabilities: (high << 16 | low) as u32,
        scramble: [&first[..8], &rest[..12]].concat(),
        plugin: fields.terminated().to_vec(),
    })
}

fn start(database: &Database, config: &Config, wants_tls: bool) -> Result<Connection> {
    let mut transport = match &config.socket {
        Some(path) => Transport::unix(path, config.connect_timeout),
        None => Transport::tcp(&config.host, config.port, config.connect_timeout),
    }?;
    let greeting = greeting(&mut transport)?;
    let is_encrypted = wants_tls && config.socket.is_none() && greeting.capabilities & TLS != 0;
    ensure!(
        is_encrypted || config.socket.is_some() || config.tls.mode < SslMode::Require,
        "the server does not offer TLS; set ssl_cert and ssl_key there, or change the sslmode"
    );
    let mut hello = Vec::new();
    hello.put_u32_le(CAPABILITIES | if is_encrypted { TLS } else { 0 });
    hello.put_u32_le(1 << 30);
    hello.put_u8(UTF8MB4);
    hello.put_bytes(0, 23);
    if is_encrypted {
        transport.socket.write_all(&[&[hello.len() as u8, 0, 0, 1], &hello[..]].concat()).map_err(lost)?;
        transport.secure(&config.tls, &config.host)?;
    }
    let mut connection =
        Connection::new(Channel::new(transport, database.stop.clone())?, 1 + u8::from(is_encrypted));
    connection.channel.timeout = Some(config.connect_timeout);
    authenticate(
        &mut connection,
        hello,
        Secrets { config, is_encrypted, scramble: greeting.scramble },
        &greeting.plugin,
    )?;

    let version = connection
        .query_one(&format!("SET {SETTINGS}, sql_mode = {EXACT_MODE}; SELECT @@version"))?
        .text(0)
        .to_owned();
    let numbers = version.split(|c: char| !c.is_ascii_digit()).take(3).map(|part| part.parse().unwrap_or(0));
    (connection.is_mariadb, connection.version) =
        (version.contains("MariaDB"), numbers.fold(0, |all, part: u32| all * 100 + part.min(99)));
    ensure!(
        connection.version >= if connection.is_mariadb { OLDEST_MARIADB } else { OLDEST_MYSQL },
        "the server is of version {version}; MySQL 8.0.20 or MariaDB 10.5, or later, is needed"
    );
    connection.run(match connection.is_mariadb {
        true => "SET max_statement_time = 0, idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0, idle_write_transaction_timeout = 0",
        false => "SET max_execution_time = 0, information_schema_stats_expiry = 0",
    })?;
    connection.channel.timeout = None;
    Ok(connection)
}

fn method(name: &[u8], secrets: &Secrets<'_>) -> Result<AuthProc> {
    let plugin = AuthPlugin::from_bytes(name);
    let is_private = secrets.config.socket.is_some() || secrets.config.tls.mode >= SslMode::Require;
    ensure!(
        plugin != AuthPlugin::MysqlClearPassword || is_private,
        "the server asks for the password in clear text; add sslmode=verify-full to the URL"
    );
    AuthProc::init(&plugin).ok().filter(|_| plugin != AuthPlugin::MysqlOldPassword).with_context(|| {
        format!("the server asks for the authentication method {}; use caching_sha2_password, mysql_native_password or ed25519", text(name))
    })
}

fn authenticate(
    connection: &mut Connection,
    mut hello: Vec<u8>,
    mut secrets: Secrets<'_>,
    offered: &[u8],
) -> Result<()> {
    // The server switches to the user's own method if this is not it.
    let name: &[u8] = if offered == b"caching_sha2_password" { offered } else { b"mysql_native_password" };
    let mut exchange = method(name, &secrets)?;
    let first = exchange.run(&secrets, &secrets.scramble)?;
    let answer = first.data().unwrap_or_default();
    let Config { user, database, .. } = secrets.config;
    ensure!(!user.contains('\0') && !database.contains('\0'), "a name holds a NUL character");
    hello.extend(
        [user.as_bytes(), &[0, answer.len() as u8], answer, database.as_bytes(), &[0], name, &[0]].concat(),
    );
    connection.send(&[], &hello)?;
    loop {
        let answer = match connection.message()? {
            [OK, ..] => return Ok(()),
            error @ [ERROR, ..] => return Err(server_error(error)),
            [END, rest @ ..] => {
                let mut switch = Fields(rest);
                exchange = method(switch.terminated(), &secrets)?;
                secrets.scramble = switch.0
                    [..if switch.0.len() == SCRAMBLE_BYTES + 1 { SCRAMBLE_BYTES } else { switch.0.len() }]
                    .to_vec();
                exchange.run(&secrets, &secrets.scramble)
            }
            [MORE_DATA, challenge @ ..] => exchange.run(&secrets, challenge),
            _ => bail!(FOREIGN),
        };
        if let Some(answer) = answer.context("authentication failed")?.data() {
            connection.send(&[], answer)?;
        }
    }
}
