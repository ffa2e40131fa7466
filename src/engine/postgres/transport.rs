//! A non-blocking socket to the server, with or without TLS.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use bytes::BytesMut;
use postgres_protocol::message::frontend;
use rustix::net::sockopt;
use rustls::ClientConnection;

use super::config::{Config, SslMode};
use super::tls;
use crate::engine::{Fault, FaultKind};

/// A silent peer is given up after one idle period and three probes: about a minute.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

trait Socket: Read + Write + AsFd + Send {}
impl<T: Read + Write + AsFd + Send> Socket for T {}

pub struct Transport {
    socket: Box<dyn Socket>,
    tls: Option<ClientConnection>,
}

pub fn lost(error: io::Error) -> anyhow::Error {
    Fault::error(FaultKind::Disconnected, format!("no connection to the server: {error}"))
}

impl Transport {
    /// With `wants_tls`, falls back to plain text only if the server and the `sslmode` both say so.
    pub fn connect(config: &Config, wants_tls: bool) -> Result<Self> {
        if let Some(path) = config.socket_path() {
            let socket = UnixStream::connect(path).map_err(lost)?;
            socket.set_nonblocking(true)?;
            return Ok(Self { socket: Box::new(socket), tls: None });
        }
        let mut socket = connect_tcp(config).map_err(lost)?;
        let mut tls = None;
        if wants_tls && server_offers_tls(&mut socket).map_err(lost)? {
            let session = tls.insert(tls::session(config)?);
            while session.is_handshaking() {
                match session.complete_io(&mut socket) {
                    Err(error) if error.kind() == ErrorKind::InvalidData => {
                        let advice = "check the host name, sslmode and sslrootcert";
                        return Err(Fault::error(
                            FaultKind::Refused,
                            format!("TLS failed: {error}; {advice}"),
                        ));
                    }
                    result => result.map_err(lost)?,
                };
            }
        } else if config.ssl_mode >= SslMode::Require {
            bail!(
                "the server does not offer TLS; run ALTER SYSTEM SET ssl = on; there, or change the sslmode"
            );
        }
        socket.set_nonblocking(true)?;
        Ok(Self { socket: Box::new(socket), tls })
    }

    /// A second handle on the socket, to wait on without holding the transport.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.socket.as_fd().try_clone_to_owned()
    }

    /// Returns 0 if nothing has arrived.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let result = match &mut self.tls {
            None => self.socket.read(buffer),
            Some(tls) => loop {
                match tls.reader().read(buffer) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                    result => break result,
                }
                if let Err(error) = tls.read_tls(&mut self.socket) {
                    break Err(error);
                }
                tls.process_new_packets().map_err(io::Error::other)?;
            },
        };
        match result {
            Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the connection")),
            result => zero_if_blocked(result),
        }
    }

    /// Takes what it can from the front of `pending`. Returns whether all of it is on its way.
    pub fn write(&mut self, pending: &mut &[u8]) -> io::Result<bool> {
        loop {
            let written = match &mut self.tls {
                Some(tls) if tls.wants_write() => zero_if_blocked(tls.write_tls(&mut self.socket))?,
                _ if pending.is_empty() => return Ok(true),
                tls => {
                    let taken = match tls {
                        Some(tls) => tls.writer().write(pending)?,
                        None => zero_if_blocked(self.socket.write(pending))?,
                    };
                    *pending = &pending[taken..];
                    taken
                }
            };
            if written == 0 {
                return Ok(false);
            }
        }
    }
}

fn zero_if_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => result,
    }
}

fn connect_tcp(config: &Config) -> io::Result<TcpStream> {
    let mut attempt = Err(ErrorKind::AddrNotAvailable.into());
    for address in (config.host.as_str(), config.port).to_socket_addrs()? {
        attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, config.connect_timeout));
    }
    let socket = attempt?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(config.connect_timeout))?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(&socket, 3)?;
    Ok(socket)
}

fn server_offers_tls(socket: &mut TcpStream) -> io::Result<bool> {
    let (mut request, mut answer) = (BytesMut::new(), [0]);
    frontend::ssl_request(&mut request);
    socket.write_all(&request)?;
    socket.read_exact(&mut answer)?;
    match answer {
        [b'S'] => Ok(true),
        [b'N'] => Ok(false),
        _ => Err(io::Error::other("what answered is not a PostgreSQL server that takes connections")),
    }
}
