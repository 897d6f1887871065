//! The adapter as the device `ble`.

use std::{sync::Arc, time::Duration};

use bmahs_device::{Context, Device, Grants, async_trait};
use bmahs_protocol::{Arg, Call, Code, Failure, Fields, Hello, Kind, Operation, Outcome, common, fields};
use serde_json::Value;
use tokio::time::{sleep_until, timeout_at};

use crate::{
    central::{Neighbour, SEARCH},
    device::{Peripheral, Route, sentence, tidy_name},
    fleet::{Fleet, is_wanted},
    radio::{Address, Error, brief_uuid, read_uuid},
    record::{Choice, seconds},
};

pub const ID: &str = "ble";
/// The operations that are tools of their own.
pub const LISTED: &[&str] = &["scan", "add"];
/// Controllers report a peripheral whose data does not change only every 10 s or so.
const RECENTLY: Duration = Duration::from_secs(30);
const SCAN_SECONDS: u32 = 5;
const SCAN_LIMIT: usize = 30;

pub struct Adapter {
    fleet: Arc<Fleet>,
}

impl Adapter {
    pub fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet }
    }

    /// The scan never stops, so this waits only until it has run for long enough.
    async fn scan(&self, call: &Call, context: &Context) -> Outcome {
        let duration = Duration::from_secs_f64(call.optional("seconds")?.unwrap_or(SCAN_SECONDS.into()));
        let service = call.optional::<String>("service")?.map(|text| read_uuid(&text)).transpose();
        let service = service.map_err(|error| Failure::bad_arg(sentence(error)))?;
        let fragment = call.optional::<String>("name_contains")?.unwrap_or_default().to_lowercase();
        let since = self.fleet.central.ready().await?;
        context.progress.report("Listening for Bluetooth LE peripherals");
        sleep_until(since + duration).await;

        let fits = |neighbour: &&Neighbour| {
            let advertisement = &neighbour.sighting.advertisement;
            neighbour.heard.elapsed() < RECENTLY
                && neighbour.sighting.name().to_lowercase().contains(&fragment)
                && service.is_none_or(|it| {
                    advertisement.service_uuids.contains(&it) || advertisement.service_data.contains_key(&it)
                })
        };
        let mut found: Vec<_> = self.fleet.central.nearby().iter().filter(fits).cloned().collect();
        found.sort_by_key(|neighbour| (std::cmp::Reverse(neighbour.sighting.rssi), neighbour.sighting.address));
        let shown: Vec<_> =
            found.iter().take(call.optional("limit")?.unwrap_or(SCAN_LIMIT)).map(|it| self.show(it)).collect();
        Ok(fields! { "left_out": found.len() - shown.len(), "peripherals": shown })
    }

    fn show(&self, Neighbour { sighting, heard, .. }: &Neighbour) -> Fields {
        let advertisement = &sighting.advertisement;
        let services =
            advertisement.service_data.iter().map(|(uuid, data)| (brief_uuid(*uuid), hex::encode(data).into()));
        let makers =
            advertisement.manufacturer_data.iter().map(|(id, data)| (format!("{id:#06x}"), hex::encode(data).into()));
        let mut shown = fields! {
            "address": sighting.address,
            "name": tidy_name(sighting.name()),
            "rssi": sighting.rssi,
            "age_s": seconds(heard.elapsed()),
            "id": self.fleet.member(sighting.address).map(|_| sighting.address.device_id()),
            "recognised": self.fleet.recognise(sighting),
            "forgotten": self.fleet.is_forgotten(sighting.address),
            "rotating_address": sighting.rotating,
            "services": advertisement.service_uuids.iter().copied().map(brief_uuid).collect::<Vec<_>>(),
            "service_data": services.collect::<Fields>(),
            "manufacturer_data": makers.collect::<Fields>(),
        };
        let empty = [Value::Null, false.into(), Value::Array(Vec::new()), Fields::new().into()];
        shown.retain(|_, value| !empty.contains(value));
        shown
    }

    async fn add(&self, call: &Call, context: &Context) -> Outcome {
        let wanted: String = call.get("peripheral")?;
        let name = call.optional::<String>("name")?;
        let name = name
            .map(|name| tidy_name(&name).ok_or_else(|| Failure::bad_arg("`name` must not be empty.")))
            .transpose()?;
        context.progress.report("Listening for the peripheral");
        let candidates = || Some(self.candidates(&wanted, true)).filter(|found| !found.is_empty());
        let peripheral = self.only(self.fleet.central.listen_until(SEARCH, candidates).await?)?;

        if peripheral.with_state(|state| state.route() == Route::Link) {
            context.progress.report("Reading its GATT table");
            peripheral.survey().await?;
        }
        let earlier = peripheral.with_state(|state| state.given_name().map(str::to_owned));
        self.choose(&peripheral, Choice::Added { name: name.or(earlier) }).await?;
        let hello = self.fleet.member(peripheral.address()).unwrap_or(peripheral.clone()).hello();
        let operations =
            hello.operations.iter().map(|operation| &operation.name).filter(|name| !common::contains(name));
        let mut result =
            fields! { "id": hello.id(), "name": hello.identity.name, "operations": operations.collect::<Vec<_>>() };
        if peripheral.with_state(|state| state.seems_to_rotate()) {
            result.insert(
                "note".into(),
                "Its address is a private one. When that changes, it must be added again.".into(),
            );
        }
        Ok(result)
    }

    async fn forget(&self, call: &Call) -> Outcome {
        let found = self.candidates(&call.get::<String>("peripheral")?, false);
        if found.is_empty() {
            return Err(Failure::bad_arg("No Bluetooth device has that address, id or name."));
        }
        let peripheral = self.only(found)?;
        if self.fleet.is_configured(peripheral.address()) {
            return Err(Failure::new(
                Code::Denied,
                "The configuration file names this peripheral. Remove it there first.",
            ));
        }
        self.choose(&peripheral, Choice::Forgotten).await?;
        Ok(fields! { "id": peripheral.address().device_id(), "name": peripheral.name() })
    }

    async fn choose(&self, peripheral: &Arc<Peripheral>, choice: Choice) -> Result<(), Failure> {
        self.fleet.choose(peripheral.clone(), choice).await.map_err(|error| {
            tracing::warn!("{error}");
            Failure::new(
                Code::InternalError,
                "That could not be saved, so nothing has changed. The gateway's log says why.",
            )
        })
    }

    /// The addresses that an address, id or name could mean.
    fn candidates(&self, wanted: &str, with_strangers: bool) -> Vec<Address> {
        // Anyone can advertise a name that spells another's address.
        let fits =
            |address, name: &str| is_wanted(wanted, address, if wanted.parse::<Address>().is_ok() { "" } else { name });
        let members = self.fleet.members().into_iter().filter(|member| fits(member.address(), &member.name()));
        let mut found: Vec<_> = members.map(|member| member.address()).collect();
        if with_strangers {
            let nearby = self.fleet.central.nearby();
            let heard = nearby.iter().filter(|it| it.heard.elapsed() < RECENTLY).map(|neighbour| &neighbour.sighting);
            let named = heard.filter(|it| fits(it.address, it.name()));
            found.extend(named.map(|sighting| sighting.address));
        }
        found.sort();
        found.dedup();
        found
    }

    fn only(&self, found: Vec<Address>) -> Result<Arc<Peripheral>, Failure> {
        let [address] = found[..] else {
            let some: Vec<_> = found.iter().take(8).map(Address::to_string).collect();
            let message = format!("{} peripherals have that name. Give the address of one.", found.len());
            return Err(Failure::bad_arg(message).with("candidates", some));
        };
        let sighting = self.fleet.central.nearby().get(address).map(|neighbour| neighbour.sighting.clone());
        let newcomer = || sighting.map(|sighting| self.fleet.newcomer(&sighting));
        Ok(self.fleet.member(address).or_else(newcomer).ok_or(Error::NotHeard)?)
    }
}

#[async_trait]
impl Device for Adapter {
    fn hello(&self) -> Hello {
        let peripheral = || Arg::string("peripheral", "Its address, id or exact name.").example("A4:C1:38:0A:1B:2C");
        let seconds = Arg::number("seconds", "How long to listen, unless the adapter has already listened that long.");
        let operations = [
            Operation::new("scan", "Lists the Bluetooth LE peripherals heard lately, strongest first, strangers too.")
                .arg(seconds.unit("s").range(0..=25).defaults_to(SCAN_SECONDS))
                .arg(Arg::string("name_contains", "Only those with this in their name.").optional())
                .arg(Arg::string("service", "Only those that advertise this service UUID.").optional())
                .arg(Arg::int("limit", "The most to list.").range(1..=2048).defaults_to(SCAN_LIMIT))
                .result("One that has an id is a device already. Any other can be added.")
                .returns(Arg::new("peripherals", Kind::Array, "Each with its address and what it advertises."))
                .returns(Arg::int("left_out", "How many more were heard."))
                .read_only(),
            Operation::new("add", "Makes a peripheral a device and keeps it, with operations from its GATT table.")
                .arg(peripheral())
                .arg(Arg::string("name", "What to call it.").optional())
                .result("The device can be called at once. Adding it grants no writes.")
                .returns(Arg::string("id", "The new device's id."))
                .returns(Arg::new("operations", Kind::Array, "The names of its operations.")),
            Operation::new(
                "forget",
                "Drops a Bluetooth device and its readings. It stays away until it is added again.",
            )
            .arg(peripheral())
            .result("The device is gone.")
            .returns(Arg::string("id", "The id that it had.")),
        ];
        let mut hello =
            Hello::new(ID, "bridge", "Bluetooth adapter", "Finds Bluetooth LE peripherals, and makes them devices.");
        hello.security.notes = "Only the gateway on this machine can call it.".into();
        hello
            .constraint("Recognised peripherals are devices by themselves; add is for the others.")
            .operations(operations)
    }

    async fn call(&self, call: Call, context: Context) -> Outcome {
        if context.grants != Grants::Operator {
            return Err(Failure::new(Code::Denied, "The adapter is not for callers on the network."));
        }
        let work = async {
            // Another process may have added or forgotten something a moment ago. A failing store is logged elsewhere.
            _ = self.fleet.load().await;
            match call.action() {
                "scan" => self.scan(&call, &context).await,
                "add" => self.add(&call, &context).await,
                _ => self.forget(&call).await,
            }
        };
        let outcome = context.cancel.run_until_cancelled(timeout_at(context.deadline, work)).await;
        outcome.and_then(Result::ok).unwrap_or_else(|| Err(Error::TimedOut("waiting for the peripheral").into()))
    }
}
