use std::{convert::Infallible, sync::Arc};

use bmahs_device::{Arg, Call, Context, Device, Frame, Hello, Operation, Outcome, async_trait, fields};
use embedded_graphics::{
    mono_font::{MonoTextStyle, iso_8859_1::FONT_10X20},
    pixelcolor::Rgb888,
    prelude::*,
    primitives::{PrimitiveStyle, Rectangle, RoundedRectangle},
    text::{Alignment, Text},
};
use image::{RgbImage, codecs::jpeg::JpegEncoder, imageops};
use parking_lot::Mutex;

use crate::{light::Light, lock::Lock, thermostat::Thermostat};

const WIDTH: u16 = 480;
const HEIGHT: u16 = 240;
/// The left edges of the light's, the door's and the hall's tiles.
const LEFTS: [i32; 3] = [15, 170, 325];

/// A touch screen with the other devices' state, and a message.
pub struct Panel {
    light: Arc<Light>,
    lock: Arc<Lock>,
    thermostat: Arc<Thermostat>,
    message: Mutex<String>,
    /// The latest frame, with what it shows and its width: most frames are like the last.
    drawn: Mutex<Option<(View, u16, Vec<u8>)>>,
}

/// The message, and each tile's text and whether it is lit.
type View = (String, [(String, bool); 3]);

impl Panel {
    pub fn new(light: Arc<Light>, lock: Arc<Lock>, thermostat: Arc<Thermostat>) -> Self {
        Self { light, lock, thermostat, message: Mutex::new("Welcome home".into()), drawn: Mutex::default() }
    }

    fn view(&self) -> View {
        let (light, locked, (temperature, target)) =
            (self.light.state(), self.lock.is_locked(), self.thermostat.state());
        let tiles = [
            ("Light", if light.on { format!("{} %", light.level) } else { "off".into() }, light.on),
            ("Door", if locked { "locked" } else { "unlocked" }.into(), !locked),
            ("Hall", format!("{temperature:.1} °C\nset {target:.1}"), target > temperature),
        ];
        (self.message.lock().clone(), tiles.map(|(title, value, lit)| (format!("{title}\n\n{value}"), lit)))
    }

    fn touch(&self, call: &Call) -> Outcome {
        let point = Point::new(call.get("x")?, call.get("y")?);
        let touched = match (LEFTS.iter().position(|left| tile(*left).contains(point)), call.optional::<i32>("y2")?) {
            (Some(0), None) => {
                self.light.switch(!self.light.state().on);
                "light"
            }
            // Unlocking needs a person's approval, which a tap must not get around.
            (Some(1), None) => {
                self.lock.bolt();
                "door"
            }
            (Some(2), Some(end)) => {
                self.thermostat.set(self.thermostat.state().1 + f64::from((point.y - end).signum()));
                "hall"
            }
            _ => "nothing",
        };
        Ok(fields! { "touched": touched })
    }
}

fn tile(left: i32) -> Rectangle {
    Rectangle::new(Point::new(left, 80), Size::new(140, 140))
}

fn draw((message, tiles): &View) -> RgbImage {
    let mut canvas = Canvas(RgbImage::from_pixel(WIDTH.into(), HEIGHT.into(), [16, 20, 28].into()));
    canvas.write(message, Point::new(240, 44));
    for ((text, lit), left) in tiles.iter().zip(LEFTS) {
        let colour = if *lit { Rgb888::new(196, 120, 16) } else { Rgb888::new(44, 54, 72) };
        let tile = RoundedRectangle::with_equal_corners(tile(left), Size::new(12, 12));
        let Ok(()) = tile.into_styled(PrimitiveStyle::with_fill(colour)).draw(&mut canvas);
        canvas.write(text, Point::new(left + 70, 125));
    }
    canvas.0
}

#[async_trait]
impl Device for Panel {
    fn hello(&self) -> Hello {
        let message = Arg::string("message", "The line at the top of the screen.");
        let operation = |name, description| {
            Operation::new(name, description).result("The message on the screen.").returns(message.clone())
        };
        Hello::new("demo-panel", "panel", "Hall panel", "A touch screen for the light, the door and the heating.")
            .constraint(
                "Occupy it. Tap Light to switch it and Door to lock it; swipe up or down on Hall for the heating.",
            )
            .model("Demo P1")
            .screen(WIDTH, HEIGHT)
            .touch()
            .operations([
                operation("show", "Shows a message, cut to 46 characters.").arg(message.clone().example("Back at six")),
                operation("status", "Reads the message.").read_only(),
            ])
    }

    async fn call(&self, call: Call, _: Context) -> Outcome {
        if matches!(call.action(), "tap" | "swipe") {
            return self.touch(&call);
        }
        let mut message = self.message.lock();
        if call.action() == "show" {
            *message = call.get::<String>("message")?.chars().filter(|c| !c.is_control()).take(46).collect();
        }
        Ok(fields! { "message": *message })
    }

    fn frame(&self, max_width: u16) -> Option<Frame> {
        let width = max_width.min(WIDTH);
        let height = (u32::from(HEIGHT) * u32::from(width) / u32::from(WIDTH)) as u16;
        let (view, mut drawn) = (self.view(), self.drawn.lock());
        if let Some((_, _, jpeg)) = drawn.as_ref().filter(|(shown, at, _)| *shown == view && *at == width) {
            return Some(Frame { width, height, jpeg: jpeg.clone() });
        }
        let mut picture = draw(&view);
        if width < WIDTH {
            picture = imageops::thumbnail(&picture, width.into(), height.into());
        }
        let mut jpeg = Vec::new();
        JpegEncoder::new_with_quality(&mut jpeg, 85).encode_image(&picture).ok()?;
        *drawn = Some((view, width, jpeg.clone()));
        Some(Frame { width, height, jpeg })
    }
}

struct Canvas(RgbImage);

impl Canvas {
    fn write(&mut self, text: &str, centre: Point) {
        let style = MonoTextStyle::new(&FONT_10X20, Rgb888::WHITE);
        let Ok(_) = Text::with_alignment(text, centre, style, Alignment::Center).draw(self);
    }
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        self.0.dimensions().into()
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(&mut self, pixels: I) -> Result<(), Infallible> {
        for Pixel(at, colour) in pixels {
            if let Some(pixel) = self.0.get_pixel_mut_checked(at.x as u32, at.y as u32) {
                pixel.0 = [colour.r(), colour.g(), colour.b()];
            }
        }
        Ok(())
    }
}
