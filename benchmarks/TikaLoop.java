import java.nio.file.*;
import java.util.*;
import org.apache.tika.io.TikaInputStream;
import org.apache.tika.metadata.Metadata;
import org.apache.tika.parser.*;
import org.apache.tika.parser.ocr.TesseractOCRConfig;
import org.apache.tika.sax.BodyContentHandler;

/** Extracts the text of the files listed on standard input, and prints the seconds of each pass. */
public class TikaLoop {
    public static void main(String[] arguments) throws Exception {
        var paths = new String(System.in.readAllBytes()).lines().map(Path::of).toList();
        var parser = new AutoDetectParser();
        var noOcr = new TesseractOCRConfig();
        noOcr.setSkipOcr(true);
        for (int pass = 0; pass < Integer.parseInt(arguments[0]); pass++) {
            var seconds = new StringJoiner(" ", "pass ", "");
            for (Path path : paths) {
                var context = new ParseContext();
                context.set(Parser.class, parser);
                context.set(TesseractOCRConfig.class, noOcr);
                var metadata = new Metadata();
                long began = System.nanoTime();
                try (var input = TikaInputStream.get(path, metadata)) {
                    parser.parse(input, new BodyContentHandler(-1), metadata, context);
                } catch (Exception unreadable) {
                    // Such files are part of the work on both sides.
                }
                seconds.add(Double.toString((System.nanoTime() - began) / 1e9));
            }
            System.out.println(seconds);
        }
    }
}
