//! Appends records to a trail.
//!
//! Any error here must end the process. After a failed write or sync nobody knows what the file
//! holds, and only recovery finds out.

use std::fs::OpenOptions;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::block::{self, Packer};
use super::cipher::{FileKey, Secrecy, TAG_BYTES};
use super::control::Control;
use super::file::{Header, Previous, Source};
use super::pool::Pool;
use super::record::{self, BLOCK_BYTES, Encoder};
use super::recovery::Recovered;
use super::release::{Memory, Pooled, Releaser};
use super::syncer::{OpenFile, Published, Syncer};
use super::window::{WINDOW_BYTES, WriteWindow};
use super::{LastChange, Location, Trail, recovery};
use crate::lcr::{Change, Lcr, Mark, Position, Table, Time};
use crate::metrics::meter;
use crate::metrics::stages::{State, Volume};

pub struct Options {
    pub source: Source,
    /// Where to begin if the trail is empty or holds an earlier epoch.
    pub start: Mark,
    /// The file is rolled at the first block that reaches this size.
    pub file_bytes: u64,
    /// Go on in a new file although the newest one is damaged.
    pub past_damage: bool,
    /// The name of the key that encrypts new files.
    pub key: Option<String>,
    pub memory: Option<Memory>,
}

/// A trail whose writer's lock is held, and whose newest file is sealed.
pub struct Recovery {
    trail: Trail,
    control: Control,
    pub(super) recovered: Option<Recovered>,
}

impl Recovery {
    pub(super) fn of(trail: &Trail, past_damage: bool) -> Result<Self> {
        let control = Control::open_for_writer(trail)?;
        Ok(Self {
            recovered: recovery::recover(trail, &control, past_damage)?,
            trail: trail.clone(),
            control,
        })
    }
}

pub struct Writer {
    trail: Trail,
    control: Control,
    /// As it is now, and as it would be with no pool.
    file_bytes: u64,
    most_file_bytes: u64,
    header: Header,
    file: Arc<OpenFile>,
    key: Option<FileKey>,
    window: WriteWindow,
    end: Location,
    encoder: Encoder,
    packer: Packer,
    /// The last position and mark taken by `append`, in a block or not.
    last: Position,
    mark: Mark,
    floor: Position,
    last_change: Option<LastChange>,
    published: Arc<Mutex<Published>>,
    syncer: Syncer,
    pool: Option<Arc<Mutex<Pool>>>,
    /// Since it was last taken. Its bytes are those of blocks.
    volume: Volume,
}

impl Writer {
    /// Recovers the trail and opens its next file. Capture resumes after `mark()`.
    pub fn open(trail: &Trail, options: Options) -> Result<Self> {
        Self::resume(Recovery::of(trail, options.past_damage)?, options, None)
    }

    pub(super) fn resume(
        recovery: Recovery,
        options: Options,
        last_change: Option<LastChange>,
    ) -> Result<Self> {
        let Recovery { trail, control, recovered } = recovery;
        let mut header = Header {
            trail_id: format!("{:016x}", getrandom::u64()?),
            seqno: 0,
            created: Time::now(),
            source: options.source,
            previous: None,
            resume: options.start,
            restart: true,
            quiet_since: None,
            last_change,
            secrecy: options.key.map(|name| Secrecy::new(&trail, &name)).transpose()?,
        };
        if let Some(recovered) = recovered {
            header.trail_id = recovered.header.trail_id;
            header.seqno = recovered.header.seqno + 1;
            header.previous = Some(recovered.end).filter(|_| recovered.quiet_since.is_none());
            header.quiet_since = recovered.quiet_since;
            if recovered.mark.position.epoch >= header.resume.position.epoch {
                ensure!(
                    recovered.header.source.identity == header.source.identity,
                    "trail {} holds changes of another database ({}); give this extract a trail of its own",
                    trail.path().display(),
                    recovered.header.source.database
                );
                header.resume = recovered.mark;
            }
        }
        let pool = options
            .memory
            .as_ref()
            .map(|memory| Pool::open(&trail, memory.bytes, memory.spills))
            .transpose()?;
        let file_bytes = pool.as_ref().map_or(u64::MAX, Pool::segment_bytes).min(options.file_bytes);
        let pool = pool.map(|pool| Arc::new(Mutex::new(pool)));
        let (file, key, end) = create(&trail, pool.as_deref(), &header)?;
        let (mark, floor) = (header.resume.clone(), header.after());
        let published = Published { file: file.clone(), end, mark: mark.clone(), floor, last_change };
        let releaser = pool
            .clone()
            .zip(options.memory)
            .map(|(pool, memory)| Releaser::open(&trail, pool, memory.keeper, &published));
        let (releaser, published) = (releaser.transpose()?, Arc::new(Mutex::new(published)));
        let mut writer = Self {
            syncer: Syncer::new(&trail, published.clone(), releaser),
            trail,
            control,
            key,
            last_change,
            file_bytes,
            most_file_bytes: options.file_bytes,
            published,
            header,
            file,
            window: WriteWindow::default(),
            end,
            encoder: Encoder::default(),
            packer: Packer::new()?,
            last: mark.position,
            mark,
            floor,
            pool,
            volume: Volume::default(),
        };
        writer.announce();
        Ok(writer)
    }

    pub fn mark(&self) -> &Mark {
        &self.mark
    }

    /// The end of what is published.
    pub fn end(&self) -> Location {
        self.end
    }

    pub fn take_volume(&mut self) -> Volume {
        std::mem::take(&mut self.volume)
    }

    pub fn syncer(&self) -> Syncer {
        self.syncer.clone()
    }

    /// Flow control: under NOSPILL, the caller takes no more from its source for as long as this holds.
    pub fn is_full(&self) -> bool {
        self.pool.as_deref().is_some_and(|pool| {
            let floor = self.published.lock().floor;
            pool.lock().must_pause(floor)
        })
    }

    /// A smaller pool gives back its memory as readers go on, or spills it at the next write.
    pub fn resize_pool(&mut self, bytes: u64) {
        if let Some(mut pool) = self.pool.as_deref().map(Mutex::lock) {
            pool.resize(bytes);
            self.file_bytes = pool.segment_bytes().min(self.most_file_bytes);
        }
    }

    /// For when the source is idle.
    pub fn rest(&mut self) {
        self.window.rest();
    }

    pub fn level(&self) -> Option<Time> {
        self.control.level()
    }

    /// Says that all which the source had at this time is published. Only a heartbeat `wakes` the readers for that.
    pub fn set_level(&self, level: Option<Time>, wakes: bool) {
        self.control.set_level(level);
        if wakes {
            self.control.wake();
        }
    }

    pub(super) fn source(&self) -> &Source {
        &self.header.source
    }

    pub(super) fn key(&self) -> Option<&str> {
        self.header.secrecy.as_ref().map(|secrecy| &*secrecy.key)
    }

    pub(super) fn last_change(&self) -> Option<LastChange> {
        self.last_change
    }

    /// For the mark that is appended next.
    pub(super) fn set_last_change(&mut self, change: Option<LastChange>) {
        self.last_change = change;
    }

    /// Writes a block of those definitions that the file does not have yet.
    pub(super) fn define<'a>(&mut self, mut tables: impl Iterator<Item = (u64, &'a Table)>) -> Result<()> {
        tables.try_for_each(|(id, table)| self.encoder.define(id, table))?;
        if !self.encoder.records.is_empty() {
            self.encoder.range = Some((self.last, self.last));
        }
        self.write_block()
    }

    /// Writes a block that was checked to follow on, with its last mark if it has any. A chunk is published with its change's last.
    pub(super) fn append_block(
        &mut self,
        frame: &[u8],
        mark: Option<(Mark, Option<LastChange>)>,
        is_whole: bool,
    ) -> Result<()> {
        self.last = block::Header::decode(frame).last;
        self.make_room(frame.len())?;
        if let Some(mark) = mark {
            (self.mark, self.last_change) = mark;
        }
        // Where exactly the last commit lies is not known, but no mark lies between it and its last change.
        let after_change = self
            .last_change
            .map(|last| Position { index: last.position.index.saturating_add(1), ..last.position });
        self.floor = self.floor.max(after_change.unwrap_or_default().min(self.mark.position));
        self.end.rba = put(&self.file, &mut self.window, &mut self.key, self.end.rba, frame)?;
        if is_whole {
            self.announce();
            self.publish()?;
        }
        Ok(())
    }

    /// Voids the unfinished transaction and all table ids. With `start`, a new epoch begins there.
    pub(super) fn begin_anew(
        &mut self,
        source: &Source,
        start: Option<&Mark>,
        key: Option<String>,
    ) -> Result<()> {
        self.write_block()?;
        if let Some(start) = start {
            (self.mark, self.last_change) = (start.clone(), None);
        }
        self.header.source.clone_from(source);
        self.header.secrecy = key.map(|name| Secrecy::new(&self.trail, &name)).transpose()?;
        self.next_file(true)
    }

    pub fn append(&mut self, lcr: &Lcr<'_>) -> Result<()> {
        self.append_as(lcr, None)
    }

    /// A change's table goes by `id`, or else by its own.
    #[inline]
    pub(super) fn append_as(&mut self, lcr: &Lcr<'_>, id: Option<u64>) -> Result<()> {
        let (position, token) = match *lcr {
            Lcr::Begin(_) => return Ok(self.encoder.push(lcr, id)?),
            Lcr::Change(change) => (change.position, None),
            Lcr::Commit { position, token } | Lcr::Idle { position, token, .. } => (position, Some(token)),
        };
        // The changes that rules make of one share its position.
        let is_in_order =
            position > self.last || position == self.last && token.is_none() && position > self.mark.position;
        ensure!(is_in_order, "the source went backwards, from position {} to {position}", self.last);
        if !self.encoder.can_reach(position) {
            self.publish()?;
        }
        match lcr {
            Lcr::Change(change) if record::is_large(change) => {
                self.write_chunks(change, id.unwrap_or(change.table.id()))?
            }
            _ => self.encoder.push(lcr, id)?,
        }
        self.last = position;
        if let Some(token) = token {
            self.mark.set(position, token);
        }
        if let Lcr::Commit { .. } = lcr {
            self.floor = position;
            self.volume.transactions += 1;
        }
        self.volume.lcrs += u64::from(token.is_none());
        if self.encoder.records.len() >= BLOCK_BYTES {
            self.publish()?;
        }
        Ok(())
    }

    /// They are published together and lie in one file, so that nobody begins to read among them.
    #[cold]
    fn write_chunks(&mut self, change: &Change<'_>, id: u64) -> Result<()> {
        self.publish()?;
        self.define(std::iter::once((id, &**change.table)))?;
        for records in self.encoder.chunks(change, id)? {
            let length = self.packer.pack(0, change.position, change.position, &records)?.len();
            self.put_packed(length)?;
        }
        self.last = change.position;
        self.announce();
        self.publish()
    }

    fn put_packed(&mut self, length: usize) -> Result<()> {
        self.make_room(length)?;
        self.volume.bytes += length as u64;
        self.end.rba = put(&self.file, &mut self.window, &mut self.key, self.end.rba, self.packer.packed())?;
        Ok(())
    }

    /// Closes the open block and wakes the readers.
    pub fn publish(&mut self) -> Result<()> {
        self.write_block()?;
        if self.end.rba >= self.file_bytes { self.roll() } else { Ok(()) }
    }

    /// Publishes if a transaction has ended since the last time. Readers could not act on less.
    pub fn publish_marks(&mut self) -> Result<()> {
        if self.encoder.range.is_some_and(|(first, _)| self.mark.position >= first) {
            self.publish()
        } else {
            Ok(())
        }
    }

    /// Goes on in the next file.
    pub fn roll(&mut self) -> Result<()> {
        self.next_file(false)
    }

    /// Voids the unfinished transaction, if there is one, so that capture can resume after `mark()`.
    pub fn restart(&mut self) -> Result<()> {
        if self.last == self.mark.position { self.publish() } else { self.next_file(true) }
    }

    fn next_file(&mut self, restart: bool) -> Result<()> {
        self.write_block()?;
        let previous = self.seal()?;
        self.header.seqno += 1;
        self.header.created = Time::now();
        self.header.previous = Some(previous);
        self.header.resume = self.mark.clone();
        (self.header.restart, self.header.quiet_since) = (restart, None);
        self.header.last_change = self.last_change;
        self.header.secrecy = self.key().map(|name| Secrecy::new(&self.trail, name)).transpose()?;
        self.last = self.header.after();
        (self.file, self.key, self.end) = create(&self.trail, self.pool.as_deref(), &self.header)?;
        self.encoder.next_file();
        self.announce();
        Ok(())
    }

    /// Publishes what is left and seals the file. What readers may still need of a trail in memory goes to disk.
    pub fn close(mut self) -> Result<()> {
        self.write_block()?;
        self.seal()?;
        let (Some(pool), _syncs) = (&self.pool, self.syncer.exclude()) else { return Ok(()) };
        pool.lock().copy(self.end)?;
        self.control.set_in_memory(None);
        pool.lock().is_closed = true;
        self.trail.remove_memory()
    }

    /// Maps room for a block of this length. If the pool has none, the file goes on on disk.
    fn make_room(&mut self, length: usize) -> Result<()> {
        let (offset, length) = (self.end.rba, (length + TAG_BYTES) as u64);
        if self.window.reaches(offset + length) {
            return Ok(());
        }
        let mut reserved = None;
        if let Some(pool) = self.pool.as_deref().filter(|_| self.file.is_in_memory) {
            let mut pool = pool.lock();
            reserved = pool.reserve(&self.file.handle, offset, length)?;
            if reserved.is_none() {
                pool.copy(self.end)?;
                self.file = open_on_disk(&self.trail, &self.header)?;
                self.control.set_in_memory(None);
                self.published.lock().file = self.file.clone();
                pool.moved(self.end.seqno)?;
            }
        }
        let length = reserved.unwrap_or(length.max(WINDOW_BYTES));
        let mapped = self.window.map(&*self.trail.disk, &self.file.handle, offset, length);
        mapped.with_context(|| format!("cannot write trail file {}", self.file.path.display()))
    }

    fn write_block(&mut self) -> Result<()> {
        let Some((first, last)) = self.encoder.range else { return Ok(()) };
        let length = self.packer.pack(self.encoder.flags, first, last, &self.encoder.records)?.len();
        self.put_packed(length)?;
        self.encoder.next_block();
        self.announce();
        Ok(())
    }

    fn seal(&mut self) -> Result<Previous> {
        let _spell = meter::enter(State::DiskSync);
        self.window = WriteWindow::default();
        let at = Previous { last: self.last, end: self.end.rba };
        recovery::seal(&self.trail, &self.file.path, &self.file.handle, at)?;
        self.pool.iter().for_each(|pool| pool.lock().sealed(at.end));
        Ok(at)
    }

    fn announce(&mut self) {
        self.control.set_in_memory(self.file.is_in_memory.then_some(self.end.seqno));
        self.control.publish(self.end);
        let mut published = self.published.lock();
        published.file = self.file.clone();
        (published.end, published.floor, published.last_change) = (self.end, self.floor, self.last_change);
        published.mark.set(self.mark.position, &self.mark.token);
    }
}

/// Returns the offset after the block, for which room was made.
fn put(
    file: &OpenFile,
    window: &mut WriteWindow,
    key: &mut Option<FileKey>,
    offset: u64,
    frame: &[u8],
) -> Result<u64> {
    let frame = key.as_mut().map_or(Ok(frame), |key| key.encrypt(frame, offset))?;
    window.write(offset, frame).with_context(|| format!("no room was made in {}", file.path.display()))?;
    Ok(offset + frame.len() as u64)
}

fn open_on_disk(trail: &Trail, header: &Header) -> Result<Arc<OpenFile>> {
    let path = trail.file_path(header.seqno);
    let handle = OpenOptions::new().read(true).write(true).open(&path);
    let handle = handle.with_context(|| format!("cannot write trail file {}", path.display()))?;
    Ok(Arc::new(OpenFile { path, handle, header: header.clone(), is_in_memory: false }))
}

/// The file appears with its whole header or not at all.
fn create(
    trail: &Trail,
    pool: Option<&Mutex<Pool>>,
    header: &Header,
) -> Result<(Arc<OpenFile>, Option<FileKey>, Location)> {
    let bytes = header.encode()?;
    let key = header.secrecy.as_ref().map(|secrecy| secrecy.file_key(trail, &bytes)).transpose()?;
    let file = match pool.map(|pool| pool.lock().create(header, &bytes)).transpose()?.flatten() {
        Some(handle) => Arc::new(OpenFile {
            path: trail.memory_path(header.seqno),
            handle,
            header: header.clone(),
            is_in_memory: true,
        }),
        None => {
            let path = trail.file_path(header.seqno);
            trail
                .disk
                .replace(&path, &bytes)
                .with_context(|| format!("cannot create trail file {}", path.display()))?;
            open_on_disk(trail, header)?
        }
    };
    Ok((file, key, Location { seqno: header.seqno, rba: bytes.len() as u64 }))
}

impl Trail {
    /// For a trail whose writer is going for good, and may have been killed with files in memory: leaves it on disk.
    pub fn leave_memory(&self) -> Result<()> {
        let Some(Pooled { newest, released, .. }) = self.state()?.and_then(|state| state.pool) else {
            return Ok(());
        };
        let key = newest.secrecy.map(|secrecy| secrecy.key);
        let options = Options {
            source: newest.source,
            start: released,
            file_bytes: u64::MAX,
            past_damage: false,
            key,
            memory: None,
        };
        let writer = Writer::open(self, options)?;
        let mut syncer = writer.syncer();
        writer.close().and_then(|()| syncer.sync()).map(drop)
    }
}
