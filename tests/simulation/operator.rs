//! What the operator does while calls are under way: pause, change the policy, and answer questions.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use bmahs_device::async_trait;
use bmahs_gateway::Gateway;
use bmahs_mcp::config::FullConfig;
use bmahs_source::{Approver, ProposedCall, Question, Verdict};
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    judge,
    story::MAIN_CAST,
    trouble::{self, pause},
    world::{Measure, chance, millis, now, pick, world},
};

pub struct Operator {
    pub gateway: Arc<Gateway>,
    /// The settings with which the gateway started.
    pub settings: Value,
    pub pause_file: PathBuf,
}

/// The person who is asked to approve.
#[derive(Debug)]
pub struct Person;

impl Operator {
    /// Finishes with the storm, with everything that it ordered lifted.
    pub async fn work(self) {
        sleep(Duration::from_secs(1)).await;
        tokio::join!(
            self.repeat(|| Measure::Pause, 3_000, 20_000),
            self.repeat(|| Measure::Deny(device(), pick(&["set", "move", "status"])), 4_000, 3_000),
            self.repeat(|| Measure::Approve(device(), pick(&["set", "move"])), 30_000, 1_000),
            self.repeat(|| Measure::Approve(device(), "set"), 30_000, 1_000),
        );
    }

    /// Takes one measure after another. The two bounds are in milliseconds.
    async fn repeat(&self, choose: impl Fn() -> Measure, longest_measure: u64, longest_gap: u64) {
        while pause(millis(0..longest_gap)).await {
            let measure = choose();
            let order = world().order(measure);
            self.apply();
            pause(millis(0..pick(&[150, longest_measure, longest_measure]))).await;
            world().lift(order);
            self.apply();
        }
    }

    /// Makes the pause file and the gateway's settings agree with the orders that stand.
    fn apply(&self) {
        let mut settings = self.settings.clone();
        let mut add =
            |list: &str, id, action| settings[list].as_array_mut().unwrap().push(format!("{id}__{action}").into());
        let mut is_paused = false;
        for order in world().orders.iter().filter(|order| order.until.is_none()) {
            match &order.measure {
                Measure::Pause => is_paused = true,
                Measure::Deny(id, action) => add("tool_deny", id, action),
                Measure::Approve(id, action) => add("approve", id, action),
                Measure::Revoke(_) => {}
            }
        }
        if is_paused {
            fs::write(&self.pause_file, "").unwrap();
        } else if self.pause_file.exists() {
            // The real clock hardly moves here, and the gateway tells two pauses apart by their files' times.
            let file = fs::File::create(&self.pause_file).unwrap();
            file.set_modified(std::time::UNIX_EPOCH + now()).unwrap();
            fs::rename(&self.pause_file, self.pause_file.with_file_name("resumed")).unwrap();
        }
        let config: FullConfig = serde_json::from_value(settings).unwrap();
        self.gateway.apply_settings(config.live);
    }
}

#[async_trait]
impl Approver for Person {
    async fn ask(&self, question: &Question) -> Verdict {
        let asked = now();
        let calls: Vec<_> = question.calls.iter().map(number).collect();
        tell!("the person is asked about calls {calls:?}");
        judge::question(&world(), asked);
        let id = world().calls[calls[0]].id.clone();
        trouble::update_during_question(&mut world(), &id);
        // A slow answer outlasts the connection.
        sleep(millis(0..pick(&[300, 3_000, 20_000]))).await;
        let is_approved = chance(85);
        tell!("the person answers {is_approved} about calls {calls:?}");

        let world = &mut *world();
        judge::question(world, asked);
        world.count(if is_approved { "approved" } else { "declined" });
        for n in &calls {
            world.calls[*n].is_approved = is_approved;
        }
        // The other steps of a batch have waited too.
        let first = world.calls[calls[0]].clone();
        for call in world.calls.iter_mut().filter(|call| call.owner == first.owner && call.began == first.began) {
            call.answered = now();
        }
        if is_approved { Verdict::Approved } else { Verdict::Refused }
    }
}

fn device() -> String {
    world().units[fastrand::usize(..MAIN_CAST)].id.clone()
}

/// Returns the number of a call in a question, which gives the device and action, and then the arguments.
fn number(call: &ProposedCall) -> usize {
    call.args["n"].as_u64().unwrap() as usize
}
