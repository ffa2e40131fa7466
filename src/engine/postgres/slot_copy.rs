//! A session that decodes log through SQL, from a temporary copy of a slot.

use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use postgres_protocol::message::frontend;

use super::Lsn;
use super::connection::{COMMAND_COMPLETE, Connection, DATA_ROW, ERROR, NOTICE, READY, Record, server_error};
use super::login::{self, Mode};
use super::pgoutput::{self, Fields};
use crate::engine::Database;
use crate::home::random_id;

/// The most new log for one call, and the most that it may read again.
pub const CALL_BYTES: u64 = 1 << 30;
/// A result can be many times as large as its log, so a call takes less where nothing limits the server's temporary files.
const UNGUARDED_CALL_BYTES: u64 = 128 << 20;

/// One free slot is left for a load.
const COPY: &str = "SELECT (pg_copy_logical_replication_slot($1, $2, true)).lsn \
                    WHERE (SELECT count(*) FROM pg_replication_slots) + 2 <= current_setting('max_replication_slots')::int";
const ADVANCE: &str = "SELECT end_lsn FROM pg_replication_slot_advance($1, $2)";
const POSITIONS: &str =
    "SELECT restart_lsn, confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = $1";

pub enum Reply<'a> {
    Message(Lsn, Fields<'a>),
    Warning(anyhow::Error),
    /// The next call, or the stream, sends the transactions in progress from their beginning.
    End,
    Failed(anyhow::Error),
    Other,
}

/// The statement whose rows come next.
#[derive(Clone, Copy)]
enum Due {
    Advance,
    Changes,
    Positions,
}

/// The last call, as far as its replies have been taken.
#[derive(Clone, Copy)]
pub struct Call {
    pub began: Instant,
    /// It returns the transactions that commit from here on.
    pub from: Lsn,
    pub messages: u64,
    pub bytes: u64,
    /// The copy's positions after it.
    pub restart: Lsn,
    pub confirmed: Lsn,
    due: Due,
}

impl Call {
    fn new(from: Lsn, due: Due) -> Self {
        Self { began: Instant::now(), from, messages: 0, bytes: 0, restart: from, confirmed: from, due }
    }
}

pub struct SlotCopy {
    pub connection: Connection,
    pub call: Call,
    /// The most new log for one call.
    pub call_bytes: u64,
    name: String,
    /// A call, with the copy and its two limits as parameters.
    sql: String,
}

impl SlotCopy {
    pub fn open(database: &Database, id: &str, streams: bool) -> Result<Self> {
        let (mut connection, name) =
            (login::open(database, Mode::Sql)?.0, format!("redotrail_catchup_{}", random_id()?));
        connection
            .script("SELECT set_config('work_mem', current_setting('logical_decoding_work_mem'), false)")?;
        // Not every platform can do the first, and not every role the second.
        let _ =
            connection.script("SET client_connection_check_interval = '1s'; SET tcp_user_timeout = '5min'");
        let _ = connection.script("SELECT set_config('temp_file_limit', '4GB', false) WHERE current_setting('temp_file_limit') = '-1'");
        let is_guarded = connection.query_one("SHOW temp_file_limit", &[])?.text(0) != "-1";
        let copied = connection.query(COPY, &[id, &name])?.pop().context("too few slots are free")?;
        let options =
            pgoutput::options(id, streams).map(|(name, value)| format!("'{name}', '{value}'")).join(", ");
        Ok(Self {
            connection,
            call: Call::new(Lsn::parse(copied.text(0))?, Due::Changes),
            call_bytes: if is_guarded { CALL_BYTES } else { UNGUARDED_CALL_BYTES },
            name,
            sql: format!("SELECT lsn, data FROM pg_logical_slot_get_binary_changes($1, $2, $3, {options})"),
        })
    }

    /// Goes on where the last call has ended, up to `until`. It ends early with the first transaction, or block of one
    /// in progress, that reaches so many messages.
    pub fn call(&mut self, until: Lsn, messages: u64) -> Result<()> {
        self.call = Call::new(self.call.confirmed, Due::Changes);
        self.send(until, messages)
    }

    /// The same, but it passes over the transactions that commit before `from`.
    pub fn call_from(&mut self, from: Lsn, until: Lsn, messages: u64) -> Result<()> {
        self.call = Call::new(from, Due::Advance);
        let parameters = [&self.name, &from.to_string()];
        self.connection.queue_query(ADVANCE, parameters.iter().map(|text| Some(text.as_bytes())))?;
        self.send(until, messages)
    }

    fn send(&mut self, until: Lsn, messages: u64) -> Result<()> {
        let until = until.min(Lsn(self.call.from.0 + self.call_bytes)).to_string();
        self.connection.queue_binary_query(&self.sql, &[&self.name, &until, &messages.to_string()])?;
        self.connection.queue_query(POSITIONS, [Some(self.name.as_bytes())].into_iter())?;
        frontend::sync(&mut self.connection.output);
        self.connection.flush()
    }

    /// The next of the replies that have arrived.
    #[inline]
    pub fn next(&mut self) -> Result<Option<Reply<'_>>> {
        let (Some((tag, body)), call) = (self.connection.buffered()?, &mut self.call) else {
            return Ok(None);
        };
        Ok(Some(match (tag, call.due) {
            (DATA_ROW, Due::Changes) => {
                let mut row = Fields(body);
                let (_, lsn, data) = (row.u16()?, row.nullable_bytes()?, row.nullable_bytes()?);
                let Some((lsn, data)) = lsn.zip(data) else {
                    bail!("the server has decoded a change to NULL")
                };
                (call.messages, call.bytes) = (call.messages + 1, call.bytes + data.len() as u64);
                Reply::Message(Fields(lsn).lsn()?, Fields(data))
            }
            (DATA_ROW, Due::Advance) => match Lsn::parse(Record::decode(body)?.text(0))? {
                reached if reached == call.from => Reply::Other,
                reached => {
                    Reply::Failed(anyhow!("the slot's copy is at {reached}, and not at {}", call.from))
                }
            },
            (DATA_ROW, Due::Positions) => {
                let row = Record::decode(body)?;
                (call.restart, call.confirmed) = (Lsn::parse(row.text(0))?, Lsn::parse(row.text(1))?);
                Reply::Other
            }
            (COMMAND_COMPLETE, due) => {
                call.due = if let Due::Advance = due { Due::Changes } else { Due::Positions };
                Reply::Other
            }
            (READY, _) => Reply::End,
            (NOTICE, _) => Reply::Warning(server_error(body)),
            (ERROR, _) => Reply::Failed(server_error(body)),
            _ => Reply::Other,
        }))
    }
}
