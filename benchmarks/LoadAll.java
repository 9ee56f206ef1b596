import java.io.*;
import java.nio.file.*;
import java.util.*;

/** Loads every sidecar below a folder, one after another, and prints how many entries they hold. */
public class LoadAll {
    public static void main(String[] arguments) throws IOException {
        long entries = 0;
        try (var paths = Files.walk(Path.of(arguments[0]))) {
            for (Path path : (Iterable<Path>) paths::iterator) {
                if (path.toString().endsWith(".metadata.properties.xml")) {
                    var properties = new Properties();
                    properties.loadFromXML(new BufferedInputStream(Files.newInputStream(path)));
                    entries += properties.size();
                }
            }
        }
        System.out.println(entries);
    }
}
