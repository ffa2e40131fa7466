//! Reads tables as of a position in the stream.
//!
//! A commit is in the log before it is visible, so a snapshot and a separately read log position
//! could both miss it. Only a new slot gives the two together; a temporary one serves.

use anyhow::{Context, Result, bail, ensure};

use super::connection::{Connection, Record};
use super::describe::COLUMNS;
use super::login::{self, Mode};
use super::{INSUFFICIENT_PRIVILEGE, Lsn, kind_of, qualified, slot};
use crate::engine::snapshot::not_captured;
use crate::engine::{Database, Fault, Part, Snapshot, SnapshotReader, joined, literal, quote};
use crate::home::random_id;
use crate::home::registry::Registration;
use crate::lcr::{Column, Definition, Kind, Position, Row, Table, TableName, Value};

/// A part is committed on the target by itself: 16 MB of the source's usual pages.
const PAGES_PER_PART: u64 = 2048;
/// For a table that was never analyzed.
const GUESSED_ROWS_PER_PAGE: f64 = 50.0;
const COPY_DATA: u8 = b'd';

pub fn take(database: &Database, capture: &Registration, readers: usize) -> Result<Snapshot> {
    let (mut replication, _) = login::open(database, Mode::Replication)?;
    ensure!(
        slot::identify(&mut replication)?.0 == capture.source.identity,
        "this is not the database that the extract was added on"
    );
    let created = replication.script(&format!(
        "CREATE_REPLICATION_SLOT redotrail_load_{} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT",
        random_id()?
    ))?;
    let created = created.first().context("the server exported no snapshot")?;
    let open = |_| {
        let (mut connection, greeting) = login::open(database, Mode::Sql)?;
        // Row security must fail the load, not hide rows from it.
        connection.script(&format!(
            "SET row_security = off; BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
            literal(created.text(2))
        ))?;
        let reader = Reader {
            connection,
            publication: capture.id.clone(),
            user: greeting.user,
            sends_generated: greeting.version >= 180_000,
        };
        Ok(Box::new(reader) as Box<dyn SnapshotReader>)
    };
    let position = Position::new(capture.start.position.epoch, Lsn::parse(created.text(1))?.0, 0);
    Ok(Snapshot { position, readers: (0..readers).map(open).collect::<Result<_>>()? })
}

struct Reader {
    connection: Connection,
    publication: String,
    user: String,
    /// Whether the stream has generated columns, as the load must then too.
    sends_generated: bool,
}

impl Reader {
    /// Also finds out whether every row may be read. The lock goes with a savepoint, so that a
    /// migration waits for one part at the most.
    fn lock(&mut self, name: &str) -> Result<()> {
        match self.connection.script(&format!("SAVEPOINT part; SELECT * FROM ONLY {name} LIMIT 0")) {
            Err(error) if Fault::has_code(&error, INSUFFICIENT_PRIVILEGE) => {
                let user = quote(&self.user);
                match error.to_string().contains("row-level") {
                    true => bail!("{error}. Run as a superuser: ALTER ROLE {user} BYPASSRLS;"),
                    false => bail!("{error}. Run: GRANT SELECT ON {name} TO {user};"),
                }
            }
            locked => locked.map(drop),
        }
    }

    fn unlock(&mut self) -> Result<()> {
        self.connection.script("ROLLBACK TO part; RELEASE part").map(drop)
    }

    fn definition(&mut self, name: &TableName, oid: &str) -> Result<Definition> {
        let column = |row: &Record| Column {
            name: row.text(1).to_owned(),
            kind: row.optional(2).map_or(Kind::Other, kind_of),
            type_name: row.text(3).to_owned(),
            generated: row.is(5),
        };
        let mut columns: Vec<Column> = self.connection.query(COLUMNS, &[oid])?.iter().map(column).collect();
        columns.retain(|column| self.sends_generated || !column.generated);
        Ok(Definition { name: name.clone(), partition: None, columns, key: Vec::new() })
    }
}

impl SnapshotReader for Reader {
    fn parts(&mut self, name: &TableName) -> Result<Vec<Part>> {
        // By the snapshot's own catalog rows: the server's shortcuts would show today's partitions.
        let sql = "WITH RECURSIVE tree (relid, root) AS ( \
                SELECT c.oid, c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = $1 AND relname = $2 \
                UNION ALL SELECT inhrelid, root FROM tree JOIN pg_inherits ON inhparent = relid JOIN pg_class ON oid = inhrelid AND relispartition) \
            SELECT root, c.oid, nspname, relname, relkind = 'r', pg_relation_size(c.oid) / current_setting('block_size')::int, \
                CASE WHEN relpages > 0 AND reltuples > 0 THEN reltuples / relpages END, \
                EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid WHERE prrelid = c.oid AND pubname = $3), \
                relkind = 'p' \
            FROM tree JOIN pg_class c ON c.oid = relid JOIN pg_namespace n ON n.oid = c.relnamespace";
        let tree = self.connection.query(sql, &[&name.schema, &name.table, &self.publication])?;
        let root =
            tree.first().with_context(|| format!("{name} was dropped as the load began; LOAD again"))?;
        let table = Table::new(self.definition(name, root.text(0))?);
        let mut parts = Vec::new();
        for leaf in tree.iter().filter(|row| !row.is(8)) {
            ensure!(leaf.is(4) && leaf.is(7), not_captured(name));
            let (sql_name, pages) =
                (qualified(&TableName::new(leaf.text(2), leaf.text(3))), leaf.number::<u64>(5).unwrap_or(0));
            self.lock(&sql_name).and_then(|()| self.unlock())?;
            let rows_per_page = leaf.number(6).unwrap_or(GUESSED_ROWS_PER_PAGE);
            for first in (0..pages.max(1)).step_by(PAGES_PER_PART as usize) {
                let next = first + PAGES_PER_PART;
                let range = format!(
                    "ctid >= '({first},0)'{}",
                    if next < pages { format!(" AND ctid < '({next},0)'") } else { String::new() }
                );
                let estimated_rows = ((next.min(pages) - first) as f64 * rows_per_page) as u64;
                parts.push(Part {
                    table: table.clone(),
                    estimated_rows,
                    locator: vec![leaf.text(1).to_owned(), sql_name.clone(), range],
                });
            }
        }
        Ok(parts)
    }

    fn read(&mut self, part: &Part, sink: &mut dyn FnMut(Row<'_>) -> Result<()>) -> Result<()> {
        let [oid, name, range] = &part.locator[..] else { bail!("the part is not of a PostgreSQL table") };
        self.lock(name)?;
        // To an older snapshot, a table that was truncated or rewritten looks empty.
        let sql = "SELECT FROM pg_class WHERE oid = $1 AND oid = to_regclass($2) AND relfilenode = pg_relation_filenode(oid)";
        ensure!(
            !self.connection.query(sql, &[oid, name])?.is_empty(),
            "{name} was truncated, rewritten or replaced during the load; LOAD again"
        );
        let columns = joined(&part.table.columns, ", ", |column| quote(&column.name));
        postgres_protocol::message::frontend::query(
            &format!("COPY (SELECT {columns} FROM ONLY {name} WHERE {range}) TO STDOUT"),
            &mut self.connection.output,
        )?;
        let (mut row, mut has_failed) = (Vec::new(), false);
        self.connection.round_trip(|tag, line| {
            if tag != COPY_DATA || has_failed {
                return Ok(());
            }
            row.clear();
            pack_copy_line(line, &mut row);
            sink(Row::new(&row)).inspect_err(|_| has_failed = true)
        })?;
        self.unlock()
    }
}

/// The server sends a row to a message, and escapes nothing but these.
fn pack_copy_line(line: &[u8], row: &mut Vec<u8>) {
    for field in line.strip_suffix(b"\n").unwrap_or(line).split(|byte| *byte == b'\t') {
        if field == b"\\N" {
            Value::Null.append_to(row);
        } else if field.contains(&b'\\') {
            let (mut bytes, mut plain) = (field.iter().copied(), Vec::with_capacity(field.len()));
            while let Some(byte) = bytes.next() {
                plain.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
                    Some(b'b') => 0x08,
                    Some(b't') => b'\t',
                    Some(b'n') => b'\n',
                    Some(b'v') => 0x0b,
                    Some(b'f') => 0x0c,
                    Some(b'r') => b'\r',
                    escaped => escaped.unwrap_or(byte),
                });
            }
            Value::Bytes(&plain).append_to(row);
        } else {
            Value::Bytes(field).append_to(row);
        }
    }
}
