//! Choosing proxies, and sharing them among our own processes. The proxy here speaks just enough plaintext for that.

use std::{
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    process::Stdio,
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

use crate::support::*;

const SENSOR: &str = "ble-f0b1e0000001";
const KEY: &str = "AQIDBAUGBwgJCgsMDQ4PEBESExQVFhcYGRobHB0eHyA=";
/// This is a batch of advertisements, in which `SENSOR` sends BTHome.
const ADVERTISEMENTS: &str = "0a2008818080809e963c1079180122120201060916d2fc4000060266080409526967";

struct Proxy {
    address: String,
    subscriptions: Arc<Mutex<Subscriptions>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Subscriptions {
    open: usize,
    ever: usize,
    /// A client has subscribed while another had the proxy.
    was_taken: bool,
}

impl Proxy {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let subscriptions = Arc::new(Mutex::default());
        // Claims go by this address, and are shared with the tests that run meanwhile.
        let mac = format!("02{:010x}", fastrand::u64(..1 << 40));
        let shared = subscriptions.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mac = mac.clone();
                let shared = shared.clone();
                thread::spawn(move || {
                    let mut is_subscriber = false;
                    _ = serve(stream, &mac, &shared, &mut is_subscriber);
                    shared.lock().open -= usize::from(is_subscriber);
                });
            }
        });
        Self { address, subscriptions }
    }

    fn subscriptions(&self) -> Subscriptions {
        *self.subscriptions.lock()
    }
}

fn serve(
    mut stream: TcpStream,
    mac: &str,
    subscriptions: &Mutex<Subscriptions>,
    is_subscriber: &mut bool,
) -> io::Result<()> {
    let text = |tag: &[u8], text: &str| [tag, &[text.len() as u8], text.as_bytes()].concat();
    loop {
        // Every message that matters here has a length and an id below 128.
        let mut header = [0; 3];
        stream.read_exact(&mut header)?;
        stream.read_exact(&mut vec![0; header[1].into()])?;
        let replies = match header[2] {
            1 => vec![(2, vec![0x08, 1, 0x10, 10])],
            // It scans, connects, pairs and sends raw advertisements.
            9 => vec![(
                10,
                [text(&[0x12], "hall"), text(&[0x1a], mac), vec![0x78, 0x2f], text(&[0x82, 1], "Hall")].concat(),
            )],
            7 => vec![(8, Vec::new())],
            80 => vec![(81, vec![0x08, 3, 0x10, 3])],
            // No peripheral is connected.
            73 => vec![(82, Vec::new())],
            66 if !*is_subscriber => {
                *is_subscriber = true;
                let mut subscriptions = subscriptions.lock();
                subscriptions.was_taken |= subscriptions.open > 0;
                subscriptions.open += 1;
                subscriptions.ever += 1;
                vec![(93, hex::decode(ADVERTISEMENTS).unwrap())]
            }
            5 | 87 => {
                subscriptions.lock().open -= usize::from(std::mem::take(is_subscriber));
                if header[2] == 5 { vec![(6, Vec::new())] } else { Vec::new() }
            }
            _ => Vec::new(),
        };
        for (id, body) in replies {
            stream.write_all(&[&[0, body.len() as u8, id], &body[..]].concat())?;
        }
    }
}

/// Returns the address of a node that wants a key, and refuses every one.
fn locked_node() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            _ = stream.write_all(b"\x01\x00\x03\x01a\x00\x01\x00\x16\x01Handshake MAC failure");
            _ = io::copy(&mut stream, &mut io::sink());
        }
    });
    address
}

fn without_adapter() -> Product {
    Product::new(&[]).env("BMAHS_BLE", "auto").env("BMAHS_BLE_ADAPTER", "none")
}

fn radios(product: &Product) -> Value {
    product.run(&["ble", "doctor", "--json", "--scan-timeout", "0"]).json()["radios"].take()
}

#[test]
fn a_running_gateway_takes_up_an_added_proxy_and_lets_go_of_a_removed_one() {
    let proxy = Proxy::start();
    let product = without_adapter();
    let served = product.http(&[]);
    let added = product.run(&["ble", "proxy", "add", &proxy.address, "--name", "Landing"]);
    assert!(added.code == 0 && added.stderr.contains("Home Assistant"), "{}", added.stderr);
    let expected = json!([
        { "name": "Landing", "room": "Hall", "backend": "esphome", "state": "scanning", "free_slots": 3, "slots": 3 }
    ]);
    assert_eq!(radios(&product), expected);
    let device = || served.anonymous().call("bmahs_devices", json!({ "query": SENSOR, "detail": true })).to_string();
    eventually("the sensor is heard", || device().contains(r#""heard_by":{"radio":"Landing","room":"Hall"}"#));

    assert_eq!(product.run(&["ble", "proxy", "remove", "landing"]).code, 0);
    eventually("the proxy is free", || proxy.subscriptions().open == 0);
    assert_eq!(proxy.subscriptions().ever, 1);
    assert_ne!(product.run(&["ble", "proxy", "remove", "landing"]).code, 0);
}

#[test]
fn adding_listing_and_the_demo_never_subscribe() {
    let proxy = Proxy::start();
    let product = without_adapter();
    for _ in 0..2 {
        assert_eq!(product.run(&["ble", "proxy", "add", &proxy.address]).code, 0);
    }
    let listed = product.run(&["ble", "proxy", "list", "--json"]).json()["proxies"].take();
    assert_eq!(listed.as_array().unwrap().len(), 1);
    assert!(listed[0]["name"] == "hall" && listed[0]["free_slots"] == 3, "{listed}");
    assert_eq!(
        product.env("BMAHS_BLE_PROXIES", &proxy.address).run(&["--demo", "ble", "scan", "--timeout", "0"]).code,
        0
    );
    assert_eq!(proxy.subscriptions(), Subscriptions::default());
}

#[test]
fn a_second_gateway_leaves_the_proxy_to_the_first_and_only_a_pairing_borrows_it() {
    let proxy = Proxy::start();
    let product = without_adapter().env("BMAHS_BLE_PROXIES", &proxy.address);
    let _served = product.http(&[]);
    eventually("the gateway has the proxy", || proxy.subscriptions().open == 1);

    // This one has another state folder, and another name for the same node.
    let other = without_adapter().env("BMAHS_BLE_PROXIES", &proxy.address.replace("127.0.0.1", "localhost"));
    let problem = radios(&other)[0]["problem"].take();
    assert!(problem.as_str().unwrap().contains("another bmahs-mcp"), "{problem}");
    let report = product.run(&["doctor", "--seconds", "0.1"]).stdout;
    assert!(report.contains("is scanning, with 3 of 3 slots free") && !report.contains("PROBLEM"), "{report}");
    assert_eq!(proxy.subscriptions().ever, 1);

    let unpaired = product.run(&["ble", "unpair", "--device", SENSOR, "--allow-pairing", "--confirm-device", SENSOR]);
    assert_eq!(unpaired.code, 0, "{}", unpaired.stderr);
    eventually("the gateway has it back", || {
        proxy.subscriptions() == Subscriptions { open: 1, ever: 3, was_taken: false }
    });
}

#[test]
fn a_lasting_gateway_takes_the_proxy_over_from_a_client_of_its_own_state_folder_only() {
    let proxy = Proxy::start();
    let [product, other] = [(); 2].map(|()| without_adapter().env("BMAHS_BLE_PROXIES", &proxy.address));
    let _client = product.serve();
    eventually("the client has the proxy", || proxy.subscriptions().open == 1);
    let stranger = other.http(&[]);
    assert_eq!(radios(&other)[0]["state"], "down");
    drop(stranger);

    let _served = product.http(&[]);
    eventually("the lasting gateway has it", || radios(&product)[0]["state"] == "scanning");
    assert_eq!(proxy.subscriptions(), Subscriptions { open: 1, ever: 2, was_taken: false });
}

#[test]
fn a_second_gateway_takes_up_the_proxy_when_the_first_has_ended() {
    let proxy = Proxy::start();
    let [first, second] = [(); 2].map(|()| without_adapter().env("BMAHS_BLE_PROXIES", &proxy.address));
    let first_served = first.http(&[]);
    eventually("the first has the proxy", || proxy.subscriptions().open == 1);
    let _second_served = second.http(&[]);
    assert_eq!(radios(&second)[0]["state"], "down");
    drop(first_served);
    eventually("the second has the proxy", || radios(&second)[0]["state"] == "scanning");
    assert_eq!(proxy.subscriptions().ever, 2);
}

#[test]
fn a_proxy_whose_address_another_has_got_is_kept_unless_that_takes_its_name_too() {
    let proxy = Proxy::start();
    let product = without_adapter();
    let earlier = |name: &str, mac: &str| json!({ "address": proxy.address, "key": null, "mac": mac, "name": name });
    let stored = json!({ "version": 1, "proxies": [earlier("Shed", "020000000001"), earlier("hall", "020000000002")] });
    std::fs::create_dir_all(product.state()).unwrap();
    std::fs::write(product.state().join("proxies.json"), stored.to_string()).unwrap();

    let added = product.run(&["ble", "proxy", "add", &proxy.address]);
    assert!(added.code == 0 && added.stderr.contains("\"Shed\" had this address"), "{}", added.stderr);
    let listed = product.run(&["ble", "proxy", "list", "--json"]).json()["proxies"].take();
    let names: Vec<_> = listed.as_array().unwrap().iter().map(|row| &row["name"]).collect();
    assert_eq!(names, ["Shed", "hall"]);
    assert_ne!(product.run(&["ble", "proxy", "remove", &proxy.address]).code, 0);
}

#[test]
fn a_wrong_key_is_named_as_such_and_is_neither_shown_nor_stored() {
    let address = locked_node();
    let product = without_adapter();
    let mut command = product.command(&["ble", "proxy", "add", &address]);
    let mut adding = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    write!(adding.stdin.take().unwrap(), "\u{feff}{KEY}\r\n").unwrap();
    let mut said = String::from_utf8(adding.wait_with_output().unwrap().stderr).unwrap();
    assert!(said.contains("was not added: wrong key"), "{said}");
    said += &product.run(&["ble", "proxy", "add", &address, KEY]).stderr;
    assert!(!product.state().join("proxies.json").exists());

    let product = product.config(&format!("[[ble.proxies]]\naddress = '{address}'\nkey = '{KEY}'"));
    let doctor = product.run(&["doctor", "--seconds", "0.1"]);
    assert!(doctor.code == 1 && doctor.stdout.contains("wrong key"), "{}", doctor.stdout);
    said += &doctor.stdout;
    assert!(!said.contains(&KEY[..20]), "{said}");
}
