//! Postgres at a distance: a proxy on loopback that lengthens each round trip.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use sqlx::postgres::PgConnectOptions;
use sqlx::{Connection, Executor, PgConnection};
use url::Url;

use crate::load::median;

/// It serves until the process ends, on threads of its own, since tokio's timers round up to a millisecond.
pub struct Proxy {
    port: u16,
}

impl Proxy {
    /// Adds `delay` to each round trip to the server of this database.
    pub fn start(url: &str, delay: Duration) -> Result<Self> {
        let (options, listener) = (url.parse::<PgConnectOptions>()?, TcpListener::bind("127.0.0.1:0")?);
        let is_tcp = options.get_socket().is_none() && !options.get_host().starts_with('/');
        ensure!(is_tcp, "a delay needs a Postgres that is reached over TCP");
        let (server, port) = ((options.get_host().to_owned(), options.get_port()), listener.local_addr()?.port());
        thread::spawn(move || {
            for client in listener.incoming() {
                if let Err(error) = client.and_then(|client| relay(client, TcpStream::connect(&server)?, delay)) {
                    eprintln!("the proxy dropped a connection: {error}");
                }
            }
        });
        Ok(Self { port })
    }

    /// Any database of that server, through the proxy.
    pub fn url(&self, direct: &str) -> Result<String> {
        let mut url = Url::parse(direct)?;
        url.set_host(Some("127.0.0.1"))?;
        url.set_port(Some(self.port)).map_err(|()| anyhow!("the database's URL cannot have a port"))?;
        // These would lead past the proxy.
        let is_address = |pair: &str| matches!(pair.split_once('='), Some(("host" | "hostaddr" | "port", _)));
        let query = url.query().unwrap_or_default().split('&').filter(|pair| !is_address(pair));
        let query = query.collect::<Vec<_>>().join("&");
        url.set_query(Some(query.as_str()).filter(|query| !query.is_empty()));
        Ok(url.into())
    }

    /// What a round trip measures with the proxy and without it.
    pub async fn describe(&self, direct: &str) -> Result<String> {
        let (near, far) = (round_trip(direct).await?, round_trip(&self.url(direct)?).await?);
        Ok(format!("`SELECT 1` takes {far:.2} ms through the proxy, and {near:.2} ms without it"))
    }
}

/// The requests bear the whole delay. A client cannot tell that from half each way, and it saves a thread and a sleep.
fn relay(client: TcpStream, server: TcpStream, delay: Duration) -> io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    deliver_late(client.try_clone()?, server.try_clone()?, delay);
    thread::spawn(move || {
        let _ = io::copy(&mut &server, &mut &client);
        client.shutdown(Shutdown::Both)
    });
    Ok(())
}

/// Delivers each byte this long after it came. One thread reads while the other sleeps, so that delays do not add up.
fn deliver_late(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    let (post, arrivals) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer)
            && post.send((Instant::now() + delay, buffer[..length].to_vec())).is_ok()
        {}
    });
    thread::spawn(move || {
        let _ = arrivals.iter().try_for_each(|(due, bytes)| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            to.write_all(&bytes)
        });
        to.shutdown(Shutdown::Both)
    });
}

/// The median, in milliseconds.
async fn round_trip(url: &str) -> Result<f64> {
    let (mut connection, mut times) = (PgConnection::connect(url).await?, Vec::new());
    for _ in 0..101 {
        let began = Instant::now();
        connection.execute("SELECT 1").await?;
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    connection.close().await?;
    Ok(median(times))
}

/// Reads `1ms`, `0.5ms` or `1`.
pub fn parse_delay(text: &str) -> Result<Duration, &'static str> {
    match text.strip_suffix("ms").unwrap_or(text).parse::<f64>() {
        Ok(millis @ 0.0..=1e3) => Ok(Duration::from_secs_f64(millis / 1e3)),
        _ => Err("expected 0 to 1000 milliseconds, such as 1ms or 0.5"),
    }
}
